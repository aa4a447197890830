//! `GET /props`, and the sampling settings as llama-server reports them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::info::VERSION;
use crate::api::{ApiError, Server};
use crate::engine::MaxTokens;
use crate::sampling::SamplingParams;

/// Our settings before any schedule, with llama-server's names for them beside ours.
pub fn generation_settings(params: &SamplingParams, max_tokens: MaxTokens) -> Value {
    let mut settings = json!(params.unscheduled_settings());
    let window = |name: &str| if settings[name] == 0 { json!(-1) } else { settings[name].clone() };
    let (MaxTokens::Exact(count) | MaxTokens::UpTo(count)) = max_tokens;
    let n_predict = i64::try_from(count).unwrap_or(-1);
    for (name, value) in [
        ("repeat_penalty", settings["repetition_penalty"].clone()),
        ("repeat_last_n", window("repetition_penalty_window")),
        ("dry_penalty_last_n", window("dry_window")),
        ("max_tokens", json!(n_predict)),
        ("n_predict", json!(n_predict)),
        ("ignore_eos", json!(params.ignore_eos)),
        ("seed", json!(params.seed)),
    ] {
        settings[name] = value;
    }
    settings
}

#[derive(Serialize, JsonSchema)]
pub struct Props {
    default_generation_settings: DefaultGenerationSettings,
    /// The most sequences in a step.
    total_slots: usize,
    model_alias: Arc<str>,
    model_path: Arc<str>,
    modalities: Modalities,
    /// This and the two tokens are empty if the model has none.
    chat_template: String,
    bos_token: String,
    eos_token: String,
    build_info: String,
    is_sleeping: bool,
    endpoint_slots: bool,
    endpoint_props: bool,
    endpoint_metrics: bool,
}

#[derive(Serialize, JsonSchema)]
struct DefaultGenerationSettings {
    params: Value,
    /// The longest prompt plus output.
    n_ctx: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct Modalities {
    vision: bool,
    video: bool,
    audio: bool,
}

pub async fn props(State(server): State<Arc<Server>>) -> Result<Json<Props>, ApiError> {
    let (defaults, config, status) = (&server.defaults.llama, &server.tokenizer_config, server.engine.status());
    let sampling = SamplingParams::take(&mut defaults.fields.clone(), &server.sampling_context)?;
    let mut params = generation_settings(&sampling, defaults.max_tokens(None, usize::MAX));
    params["seed"] = defaults.fields.get("seed").cloned().unwrap_or(json!(-1));
    let [bos_token, eos_token] = ["bos_token", "eos_token"].map(|name| config.special_token(name).unwrap_or("").into());
    Ok(Json(Props {
        default_generation_settings: DefaultGenerationSettings { params, n_ctx: server.max_model_len() },
        total_slots: server.engine.config.max_num_seqs,
        model_alias: Arc::clone(&server.model_names[0]),
        model_path: status.model_path,
        modalities: Modalities::default(),
        chat_template: config.chat_template("default").unwrap_or("").into(),
        bos_token,
        eos_token,
        build_info: format!("sconce {VERSION}"),
        is_sleeping: status.released.weights,
        endpoint_slots: false,
        endpoint_props: false,
        endpoint_metrics: true,
    }))
}
