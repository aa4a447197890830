//! Checks the imports in `src` against the table of layers in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};

/// A path from the crate's root, such as `["engine", "scheduler"]`, or one that starts with another crate's name.
type Path = Vec<String>;

/// The paths in one source file, as they are written. Its tests are left out.
#[derive(Default)]
struct Module {
    children: Vec<String>,
    /// What each name of a `use` stands for.
    imports: BTreeMap<String, Path>,
    /// Its private imports, and the paths in its code. A re-export alone is no dependency.
    references: Vec<Path>,
}

impl Module {
    fn add_import(&mut self, mut path: Path, tree: &syn::UseTree, is_private: bool) {
        let (name, alias) = match tree {
            syn::UseTree::Path(syn::UsePath { ident, tree, .. }) => {
                path.push(ident.to_string());
                return self.add_import(path, tree, is_private);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_import(path.clone(), tree, is_private));
            }
            syn::UseTree::Glob(_) => return self.references.push(path),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(renamed) => (&renamed.ident, Some(renamed.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.references.extend(is_private.then(|| path.clone()));
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_import(Vec::new(), &item.tree, matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.content.is_none() && item.ident != "tests" && item.ident != "testing" {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_attribute(&mut self, attribute: &syn::Attribute) {
        if attribute.path().is_ident("derive") {
            let derived = attribute.parse_args_with(Punctuated::<syn::Path, syn::Token![,]>::parse_terminated);
            derived.unwrap().iter().for_each(|path| self.visit_path(path));
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names = Path::from_iter(path.segments.iter().map(|segment| segment.ident.to_string()));
        // A single lowercase name is usually a variable.
        if names.len() > 1 || names[0].starts_with(char::is_uppercase) {
            self.references.push(names);
        }
        visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Path, Module>);

impl Crate {
    fn read(source_of: &dyn Fn(&Path) -> String) -> Self {
        let (mut modules, mut unread) = (Self::default(), vec![Path::new()]);
        while let Some(path) = unread.pop() {
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&source_of(&path)).unwrap());
            unread.extend(module.children.iter().map(|child| [&path[..], std::slice::from_ref(child)].concat()));
            modules.0.insert(path, module);
        }
        modules
    }

    /// The module that defines what `path` names when it is written in `module`. Re-exports are followed.
    fn resolve(&self, module: &[String], path: &[String]) -> Path {
        let Some((first, rest)) = path.split_first() else { return module.to_vec() };
        let child = [module, std::slice::from_ref(first)].concat();
        match (first.as_str(), self.0[module].imports.get(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("super", _) => self.resolve(&module[..module.len() - 1], rest),
            ("self", _) => self.resolve(module, rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            (_, Some(import)) if import[0] != *first => self.resolve(module, &[import, rest].concat()),
            _ => module.to_vec(),
        }
    }

    /// Each module with a module or crate that it depends on.
    fn dependencies(&self) -> BTreeSet<(Path, Path)> {
        let mut pairs = BTreeSet::new();
        for (from, module) in self.0.iter().filter(|(path, _)| !path.is_empty()) {
            for path in &module.references {
                let to = self.resolve(from, path);
                let is_crate = to == *from && module.imports.get(&path[0]).is_none_or(|import| import[0] == path[0]);
                pairs.insert((from.clone(), if is_crate { path[..1].to_vec() } else { to }));
            }
        }
        pairs
    }

    /// The dependencies that a row of the page's table forbids.
    fn forbidden_imports(&self, page: &str) -> Vec<String> {
        let paths = |text: &str| -> Vec<Path> {
            text.split('`').skip(1).step_by(2).map(|path| path.split("::").map(String::from).collect()).collect()
        };
        let table = page.lines().skip_while(|line| !line.contains("| Must not import |")).skip(2);
        let rows: Vec<Vec<_>> = table.map_while(|line| Some(line.strip_prefix('|')?.split('|').collect())).collect();
        let layers: Vec<_> = rows.iter().map(|row| paths(row[0]).remove(0)).collect();
        let is_forbidden = |(from, to): &(Path, Path)| {
            let layer = layers.iter().position(|layer| from.starts_with(layer)).expect("the page lists every layer");
            let (banned, allowed) = rows[layer][2].split_once("except").unwrap_or((rows[layer][2], ""));
            let is_among = |paths: &[Path]| paths.iter().any(|path| to.starts_with(path));
            is_among(&layers[..layer]) || (is_among(&paths(banned)) && !is_among(&paths(allowed)))
        };
        self.dependencies().into_iter().filter(is_forbidden).map(|(from, to)| describe(&from, &to)).collect()
    }

    /// The dependencies that are part of a cycle. Within a folder, each file and each subfolder is one node.
    fn cyclic_imports(&self) -> Vec<String> {
        let mut edges = BTreeMap::new();
        for (from, to) in self.dependencies().into_iter().filter(|(from, to)| from != to && self.0.contains_key(to)) {
            let depth = 1 + from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let node = |path: &Path| (depth, path[..depth.min(path.len())].to_vec());
            edges.insert((node(&from), node(&to)), describe(&from, &to));
        }
        let is_cyclic = |(start, next): &(_, _)| {
            let (mut seen, mut unvisited) = (BTreeSet::new(), vec![next]);
            while let Some(node) = unvisited.pop() {
                unvisited.extend(edges.keys().filter(|(from, to)| from == node && seen.insert(to)).map(|(_, to)| to));
            }
            seen.contains(start)
        };
        edges.iter().filter(|(edge, _)| is_cyclic(edge)).map(|(_, description)| description.clone()).collect()
    }
}

fn describe(from: &Path, to: &Path) -> String {
    format!("{} imports {}", from.join("::"), to.join("::"))
}

fn sconce() -> Crate {
    Crate::read(&|path| {
        let stem = if path.is_empty() { "lib".into() } else { path.join("/") };
        let file = fs::read_to_string(format!("src/{stem}.rs"));
        file.or_else(|_| fs::read_to_string(format!("src/{stem}/mod.rs"))).unwrap()
    })
}

#[test]
fn no_layer_imports_what_the_architecture_page_forbids() {
    let found = sconce().forbidden_imports(&fs::read_to_string("docs/architecture.md").unwrap());
    assert!(found.is_empty(), "docs/architecture.md forbids these:\n{}", found.join("\n"));
}

#[test]
fn imports_form_no_cycle() {
    let found = sconce().cyclic_imports();
    assert!(found.is_empty(), "these imports form cycles:\n{}", found.join("\n"));
}

#[test]
fn both_checks_see_through_re_exports_and_paths_in_code() {
    let example = Crate::read(&|path| {
        let source = match path.join("::").as_str() {
            "" => "mod top; mod low;",
            "top" => "use crate::low::{A, B}; use {clap::Args, serde::Serialize};",
            "low" => "mod a; mod b; mod c; pub use a::A; pub use b::B;",
            "low::a" => "use super::B; pub struct A; #[cfg(test)] mod tests { use super::c::C; }",
            "low::b" => "pub struct B; fn f() { super::a::g() }",
            "low::c" => "use super::A; #[derive(serde::Serialize)] struct C;",
            other => panic!("{other}"),
        };
        source.into()
    });
    assert_eq!(example.cyclic_imports(), ["low::a imports low::b", "low::b imports low::a"]);
    let (header, top, low) = (
        "| Module | Job | Must not import |\n|-|-|-|",
        "| `top` | | `clap`, `low` except `low::b` |",
        "| `low` | | `serde` |",
    );
    assert_eq!(
        example.forbidden_imports(&[header, top, low].join("\n")),
        ["low::c imports serde", "top imports clap", "top imports low::a"]
    );
    assert!(example.forbidden_imports(&[header, low, top].join("\n")).contains(&"top imports low::b".into()));
}
