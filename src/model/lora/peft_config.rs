//! Reads PEFT's `adapter_config.json`. An option that is not implemented gives an error that names it.

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::fields::{FieldError, Fields, OneOrMany, json_eq};

/// The keys that have no effect on inference. Any other key that is not read must be off.
#[rustfmt::skip]
const IGNORED_KEYS: [&str; 18] = [
    "astra_config", "auto_mapping", "corda_config", "eva_config", "inference_mode", "layers_pattern", "loftq_config",
    "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core", "monteclora_config", "peft_version",
    "qalora_group_size", "revision", "runtime_config", "task_type", "velora_config",
];
/// The values of `init_lora_weights`, beside true and false, that leave the base model's weights unchanged.
const PLAIN_INITIALIZATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The names that PEFT lists in `modules_to_save` for any classifier.
const CLASSIFIER_HEADS: [&str; 3] = ["score", "classifier", "pre_classifier"];

/// A setting with overrides for the modules whose names match a pattern. The first match wins.
struct PerModule<T> {
    default: T,
    overrides: Vec<(Regex, T)>,
}

impl<T: Copy + DeserializeOwned> PerModule<T> {
    fn take(fields: &mut Fields, [key, patterns_key]: [&str; 2], default: T) -> Result<Self, FieldError> {
        let read = |(pattern, value): (String, Value)| {
            let invalid =
                |reason: &dyn std::fmt::Display| FieldError::new(patterns_key, format!("{pattern:?}: {reason}"));
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| invalid(&error))?;
            Ok((regex, serde_json::from_value(value).map_err(|error| invalid(&error))?))
        };
        let overrides = fields.take_or(patterns_key, Map::new())?.into_iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self { default: fields.take_or(key, default)?, overrides })
    }

    fn of(&self, module: &str) -> T {
        self.overrides.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.default, |&(_, value)| value)
    }
}

/// The value of `target_modules` or `exclude_modules`.
enum Modules {
    Pattern(Regex),
    Suffixes(Vec<String>),
}

impl Modules {
    /// Returns `None` if the key is absent, or has a pattern that only Python can read. The adapter's tensors then
    /// decide.
    fn take(fields: &mut Fields, key: &str) -> Result<Option<Self>, FieldError> {
        Ok(fields.take::<OneOrMany<String>>(key)?.and_then(|value| match value {
            OneOrMany::One(pattern) if pattern == "all-linear" => None,
            OneOrMany::One(pattern) => Regex::new(&format!("^({pattern})$")).ok().map(Self::Pattern),
            OneOrMany::Many(names) => Some(Self::Suffixes(names)),
        }))
    }

    fn contains(&self, module: &str) -> bool {
        match self {
            Self::Pattern(pattern) => pattern.is_match(module),
            Self::Suffixes(names) => (names.iter().filter_map(|name| module.strip_suffix(name)))
                .any(|start| start.is_empty() || start.ends_with('.')),
        }
    }
}

pub struct PeftConfig {
    ranks: PerModule<usize>,
    alphas: PerModule<f64>,
    is_rank_stabilized: bool,
    targets: Option<Modules>,
    excluded: Option<Modules>,
    /// The value of `layers_to_transform`. If it is empty, all layers are adapted.
    layers: Vec<usize>,
    /// Whether either of those two keys is set.
    is_filtered: bool,
    pub base_model: Option<String>,
}

impl PeftConfig {
    pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
        fields
            .take_if("peft_type", "\"LORA\"", |kind: &String| kind == "LORA")?
            .ok_or_else(|| FieldError::missing("peft_type"))?;
        fields.refuse("bias", &[json!("none")])?;
        fields.refuse_unless("init_lora_weights", |value| {
            value.is_boolean()
                || value.as_str().is_some_and(|name| PLAIN_INITIALIZATIONS.contains(&&*name.to_lowercase()))
        })?;
        let saved: Vec<String> = fields.take_or("modules_to_save", Vec::new())?;
        if let Some(module) = saved.iter().find(|module| !CLASSIFIER_HEADS.contains(&module.as_str())) {
            return Err(FieldError::new("modules_to_save", format!("is not supported with {module:?}")));
        }
        let config = Self {
            ranks: PerModule::take(&mut fields, ["r", "rank_pattern"], 8)?,
            alphas: PerModule::take(&mut fields, ["lora_alpha", "alpha_pattern"], 8.0)?,
            is_rank_stabilized: fields.take_or("use_rslora", false)?,
            base_model: fields.take("base_model_name_or_path")?,
            is_filtered: ["layers_to_transform", "exclude_modules"].iter().any(|key| fields.get(key).is_some()),
            targets: Modules::take(&mut fields, "target_modules")?,
            excluded: Modules::take(&mut fields, "exclude_modules")?,
            layers: fields.take("layers_to_transform")?.map(OneOrMany::into_vec).unwrap_or_default(),
        };
        let is_off = |value: &Value| [json!(false), json!([]), json!({})].iter().any(|off| json_eq(off, value));
        match fields.into_map().into_iter().find(|(key, value)| !IGNORED_KEYS.contains(&key.as_str()) && !is_off(value))
        {
            Some((key, _)) => Err(FieldError::new(key, "is not supported")),
            None => Ok(config),
        }
    }

    /// The rank and the scale of a module, by its full name in the model that the adapter was trained on.
    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        let rank = self.ranks.of(module);
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (rank, (self.alphas.of(module) / divisor) as f32)
    }

    /// Whether PEFT adapts a module, by its full name in the model that the adapter was trained on.
    pub fn selects(&self, module: &str) -> bool {
        let layer = module.split('.').find_map(|part| part.parse().ok());
        (self.layers.is_empty() || layer.is_some_and(|layer| self.layers.contains(&layer)))
            && self.targets.as_ref().is_none_or(|targets| targets.contains(module))
            && !self.excluded.as_ref().is_some_and(|excluded| excluded.contains(module))
    }

    /// Whether the config says for sure that the adapter changes this module, whose name may lack a prefix.
    pub fn requires(&self, module: &str) -> bool {
        matches!(self.targets, Some(Modules::Suffixes(_))) && !self.is_filtered && self.selects(module)
    }
}
