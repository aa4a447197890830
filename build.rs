//! Hashes the sources, the dependencies and the compiler version into the build id in a GPU's `system_fingerprint`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;
use std::process::Command;

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return std::fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| hash_tree(entry, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for input in ["src", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
        hash_tree(Path::new(input), &mut hasher)?;
    }
    Command::new(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
        .arg("-vV")
        .output()?
        .stdout
        .hash(&mut hasher);
    println!("cargo::rustc-env=SCONCE_BUILD={:08x}", hasher.finish() as u32);
    Ok(())
}
