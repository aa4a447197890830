//! Reads the files that sentence-transformers saves beside a checkpoint, in their old and their new form.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::backend::StoredTensor;
use crate::fields::{FieldError, Fields, OneOrMany};
use crate::model::files::{Files, stays_inside};
use crate::model::pooling::{ChatWrapping, InputFormat, Linear, Module, Pooling, PoolingMode, Projection, Residual};
use crate::model::safetensors::{SINGLE_FILE, open_floats};
use crate::model::weights::check_shape;

const MODULES: &str = "modules.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
/// The old form has a switch for each mode, and concatenates them in this order.
const MODE_SWITCHES: [(&str, PoolingMode); 6] = [
    ("pooling_mode_cls_token", PoolingMode::Cls),
    ("pooling_mode_max_tokens", PoolingMode::Max),
    ("pooling_mode_mean_tokens", PoolingMode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", PoolingMode::MeanSqrtLen),
    ("pooling_mode_weightedmean_tokens", PoolingMode::WeightedMean),
    ("pooling_mode_lasttoken", PoolingMode::Last),
];

#[derive(Deserialize)]
struct ListedModule {
    path: String,
    r#type: String,
}

impl ListedModule {
    /// The name of its class, if that is one of sentence-transformers' own.
    fn class(&self) -> Option<&str> {
        self.r#type.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }

    fn file(&self, name: &str) -> Result<String, FieldError> {
        let file = format!("{}/{name}", self.path);
        if stays_inside(&file) {
            Ok(file)
        } else {
            Err(FieldError::new(MODULES, format!("names the folder {:?}", self.path)))
        }
    }

    /// Reads its config with `read`. An error about a key names the file.
    fn read<T>(&self, files: &dyn Files, read: impl FnOnce(&mut Fields) -> Result<T, FieldError>) -> Result<T> {
        let file = self.file("config.json")?;
        let mut config: Fields = files.find_json(&file)?.ok_or_else(|| FieldError::new(&file, "is missing"))?;
        let mut read_all = || {
            for key in ["module_input_name", "module_output_name"] {
                config.refuse(key, &[json!("sentence_embedding")])?;
            }
            Ok(())
        };
        Ok(read_all().and_then(|()| read(&mut config)).map_err(in_file(&file))?)
    }

    /// Returns a function that gives its tensors by name and shape.
    fn tensors(&self, files: &dyn Files) -> Result<impl Fn(&str, &[usize]) -> Result<StoredTensor> + use<>> {
        let file = self.file(SINGLE_FILE)?;
        let path =
            files.find(&file)?.ok_or_else(|| FieldError::new(&file, "is missing; save the model as safetensors"))?;
        let tensors = open_floats(&path)?;
        Ok(move |name: &str, shape: &[usize]| {
            let tensor = tensors.get(name).with_context(|| format!("{file} has no tensor {name}"))?;
            check_shape(name, &tensor.shape, shape, &format!("the modules before {file}")).map(|()| tensor.clone())
        })
    }
}

fn in_file(file: &str) -> impl Fn(FieldError) -> FieldError {
    move |error| FieldError::new(format!("{file}: {}", error.field), error.reason)
}

/// Returns `None` unless the files describe an embedding model.
pub fn read_embedder(files: &dyn Files, hidden_size: usize) -> Result<Option<Pooling>> {
    let Some(modules) = files.find_json::<Vec<ListedModule>>(MODULES)? else { return Ok(None) };
    let mut config: Fields = files.find_json(MODEL_CONFIG)?.unwrap_or_default();
    if config.get("model_type").is_some_and(|kind| kind == "CrossEncoder") {
        return Ok(None);
    }
    config.refuse("model_type", &[json!("SentenceTransformer")]).map_err(in_file(MODEL_CONFIG))?;
    let unsupported = |module: &ListedModule| {
        FieldError::new(MODULES, format!("the module {:?} is not supported there", module.r#type))
    };
    let [transformer, pooling, later @ ..] = &modules[..] else {
        return Err(FieldError::new(MODULES, "has no Pooling module").into());
    };
    for (module, class) in [(transformer, "Transformer"), (pooling, "Pooling")] {
        if module.class() != Some(class) {
            return Err(unsupported(module).into());
        }
    }
    let (modes, includes_prompt) =
        pooling.read(files, |config| Ok((read_modes(config)?, config.take_or("include_prompt", true)?)))?;
    let mut projection = Projection::default();
    for module in later {
        let inputs = projection.outputs(modes.len() * hidden_size);
        projection.0.push(match module.class() {
            Some("Dense") => read_dense(files, module, inputs)?,
            Some("LayerNorm") => {
                let tensor = module.tensors(files)?;
                let values = |name| tensor(name, &[inputs])?.values();
                Module::LayerNorm { weight: values("norm.weight")?, bias: values("norm.bias")? }
            }
            Some("Normalize") => Module::Normalize,
            Some("Dropout") => continue,
            _ => return Err(unsupported(module).into()),
        });
    }
    let truncate_dim = config.take_in("truncate_dim", 1..=1 << 24).map_err(in_file(MODEL_CONFIG))?;
    let input = InputFormat { excludes_prompt: !includes_prompt, ..read_input_format(files, config)? };
    Ok(Some(Pooling { modes: modes.into(), projection: Arc::new(projection), input, classifier: None, truncate_dim }))
}

/// The input format of a classifier, which has one of its own only if a `CrossEncoder` saved it.
pub fn read_cross_encoder(files: &dyn Files) -> Result<InputFormat> {
    let Some(modules) = files.find_json::<Vec<ListedModule>>(MODULES)? else { return Ok(InputFormat::default()) };
    if let Some(module) = modules.get(1) {
        let reason = format!("the module {:?} is not supported after a classifier", module.r#type);
        return Err(FieldError::new(MODULES, reason).into());
    }
    read_input_format(files, files.find_json(MODEL_CONFIG)?.unwrap_or_default())
}

fn read_modes(config: &mut Fields) -> Result<Vec<PoolingMode>, FieldError> {
    let mut modes = config.take::<OneOrMany<PoolingMode>>("pooling_mode")?.map(OneOrMany::into_vec).unwrap_or_default();
    if modes.is_empty() {
        for (switch, mode) in MODE_SWITCHES {
            modes.extend(config.take_or(switch, false)?.then_some(mode));
        }
    }
    Ok(if modes.is_empty() { vec![PoolingMode::Mean] } else { modes })
}

fn read_dense(files: &dyn Files, module: &ListedModule, inputs: usize) -> Result<Module> {
    let (outputs, has_bias, has_residual, activation) = module.read(files, |config| {
        let outputs =
            config.take_in("out_features", 1..=1 << 24)?.ok_or_else(|| FieldError::missing("out_features"))?;
        Ok((outputs, config.take_or("bias", true)?, config.take_or("use_residual", false)?, read_activation(config)?))
    })?;
    let tensor = module.tensors(files)?;
    let matrix = |name| Linear::load(&tensor(name, &[outputs, inputs])?);
    let residual = match has_residual {
        false => Residual::None,
        true if inputs == outputs => Residual::Input,
        true => Residual::Projected(matrix("residual.weight")?),
    };
    let bias = if has_bias { tensor("linear.bias", &[outputs])?.values()? } else { Vec::new() };
    Ok(Module::Dense { linear: matrix("linear.weight")?, bias, activation, residual })
}

fn read_activation(config: &mut Fields) -> Result<fn(f32) -> f32, FieldError> {
    const KEY: &str = "activation_function";
    let class = config.take_or(KEY, String::from("torch.nn.Tanh"))?;
    Ok(match class.strip_prefix("torch.nn.").and_then(|path| path.rsplit('.').next()) {
        Some("Identity") => |x| x,
        Some("Tanh") => libm::tanhf,
        Some("ReLU") => |x| if x < 0.0 { 0.0 } else { x },
        Some("Sigmoid") => |x| 1.0 / (1.0 + libm::expf(-x)),
        Some("SiLU") => |x| x / (1.0 + libm::expf(-x)),
        Some("GELU") => |x| x / 2.0 * (1.0 + libm::erff(x / std::f32::consts::SQRT_2)),
        _ => return Err(FieldError::new(KEY, format!("{class:?} is not supported"))),
    })
}

/// `config` is the contents of [`MODEL_CONFIG`].
fn read_input_format(files: &dyn Files, mut config: Fields) -> Result<InputFormat> {
    let transformer: Fields = files.find_json(TRANSFORMER_CONFIG)?.unwrap_or_default();
    let mut format = read_transformer(transformer).map_err(in_file(TRANSFORMER_CONFIG))?;
    let mut read_prompts = || {
        let prompts: BTreeMap<String, Option<String>> = config.take_or("prompts", BTreeMap::new())?;
        let built_in = ["query", "document"].map(|name| (name.into(), None));
        format.prompts =
            built_in.into_iter().chain(prompts).map(|(name, text)| (name, text.unwrap_or_default())).collect();
        let is_known = |name: &String| format.prompts.contains_key(name);
        config.take_if("default_prompt_name", "the name of one of the prompts", is_known)
    };
    format.default_prompt_name = read_prompts().map_err(in_file(MODEL_CONFIG))?;
    // The new form saves the limit only here. A tokenizer without one has a huge float.
    let tokenizer: Fields = files.find_json("tokenizer_config.json")?.unwrap_or_default();
    let saved_limit = tokenizer.get("model_max_length").and_then(Value::as_u64).filter(|&limit| limit > 0);
    format.max_tokens = format.max_tokens.or(saved_limit.map(|limit| limit as usize));
    Ok(format)
}

fn read_transformer(mut config: Fields) -> Result<InputFormat, FieldError> {
    config.refuse("transformer_task", &[json!("feature-extraction"), json!("sequence-classification")])?;
    for key in ["query_expansion", "config_args", "config_kwargs"] {
        config.refuse(key, &[json!({})])?;
    }
    let mut processing = config.take_or("processing_kwargs", Fields::default())?;
    let mut text = processing.take_or("text", Fields::default())?;
    text.inherit(&processing.take_or("common", Fields::default())?);
    let mut variables = processing.take_or("chat_template", Map::new())?;
    variables.retain(|name, _| name != "restore_suffix");
    let message = config.take_or("modality_config", Fields::default())?.take_value("message");
    Ok(InputFormat {
        max_tokens: text.take_in("max_length", 1..=usize::MAX)?.or(config.take_in("max_seq_length", 1..=usize::MAX)?),
        lowercases: config.take_or("do_lower_case", false)?,
        omits_special_tokens: !text.take_or("add_special_tokens", true)?,
        chat: message.map(|message| ChatWrapping { has_parts: message["format"] == "structured", variables }),
        ..InputFormat::default()
    })
}
