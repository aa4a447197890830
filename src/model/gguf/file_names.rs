//! Interprets the names of GGUF files, to tell models from other files and to find quantisation types and shards.

/// The quantisation types that are tried, in order, when the user names none.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Splits `STEM-00001-of-00003.gguf` into the stem, the shard's number and the number of shards.
pub fn parse_shard_name(name: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    Some((stem, parse(number)?, parse(count)?))
}

/// `number` counts from 1.
pub fn shard_name(stem: &str, number: usize, count: usize) -> String {
    format!("{stem}-{number:05}-of-{count:05}.gguf")
}

/// Returns the language models among `names`, sorted. A sharded model is listed once, by its first shard.
pub fn list_models(names: &[String]) -> Vec<&str> {
    let is_model = |name: &&str| {
        let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let is_draft = ["mtp-", "eagle3-", "dflash-", "draft-"].iter().any(|start| file.starts_with(start));
        // A model that was quantised with an importance matrix may have "imatrix" in its name, but then it names a type
        // too.
        let names_a_type = file.as_bytes().windows(3).any(|window| matches!(window, [b'q', b'0'..=b'9', b'_']));
        let is_importance_matrix = file.contains("imatrix") && !names_a_type;
        file.ends_with(".gguf")
            && !file.starts_with('.')
            && !file.contains("mmproj")
            && !is_draft
            && !is_importance_matrix
    };
    let mut models: Vec<&str> = names.iter().map(String::as_str).filter(is_model).collect();
    models.sort_unstable();
    let stem = |name| parse_shard_name(name).map(|(stem, ..)| stem);
    models.dedup_by(|a, b| stem(a).is_some() && stem(a) == stem(b));
    models
}

/// Returns the model with the shortest name that has `tag` between separators, ignoring case.
pub fn find_by_tag<'a>(models: &[&'a str], tag: Option<&str>) -> Option<&'a str> {
    let Some(tag) = tag.map(str::to_lowercase) else {
        return DEFAULT_TAGS.iter().find_map(|tag| find_by_tag(models, Some(tag))).or(models.first().copied());
    };
    let has_tag = |name: &&str| {
        let name = name.to_lowercase();
        name.match_indices(&tag).any(|(at, _)| {
            let (before, after) = (name[..at].chars().next_back(), name[at + tag.len()..].chars().next());
            before.is_none_or(|c| "-_./".contains(c)) && after.is_none_or(|c| "-./".contains(c))
        })
    };
    models.iter().copied().filter(|name| !tag.is_empty() && has_tag(name)).min_by_key(|name| name.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_matches_a_whole_component_of_a_file_name() {
        let names = [
            "README.md",
            "m-BF16.gguf",
            "m-Q4_K_M-UD.gguf",
            "m-Q4_K_M.gguf",
            "m-IQ4_XS-imatrix.gguf",
            "m.q4_k.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-imatrix.gguf",
            "mmproj-F16.gguf",
            "mtp-m-Q6_K.gguf",
        ]
        .map(String::from);
        let models = list_models(&names);
        assert_eq!(models.len(), 6);
        for (tag, expected) in [
            (None, Some("m-Q4_K_M.gguf")),
            (Some("q4_k_m"), Some("m-Q4_K_M.gguf")),
            (Some("Q4_K"), Some("m.q4_k.gguf")),
            (Some("IQ4_XS"), Some("m-IQ4_XS-imatrix.gguf")),
            (Some("Q8_0"), Some("Q8_0/m-Q8_0-00001-of-00002.gguf")),
            (Some("m-BF16.gguf"), Some("m-BF16.gguf")),
            (Some("F16"), None),
            (Some("Q6_K"), None),
            (Some(""), None),
        ] {
            assert_eq!(find_by_tag(&models, tag), expected, "{tag:?}");
        }
        assert_eq!(find_by_tag(&["a-F16.gguf", "a-Q8_0.gguf"], None), Some("a-Q8_0.gguf"));
        assert_eq!(find_by_tag(&["a-F16.gguf"], None), Some("a-F16.gguf"));
    }
}
