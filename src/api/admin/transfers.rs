//! The routes through which trainers send weights over NCCL or CUDA IPC. They are refused with the remedy, because a
//! 404 would leave the trainer's user guessing.

use axum::http::StatusCode;

use crate::api::ApiError;
use crate::api::route::Route;

const SGLANG_REMEDY: &str = "save the weights below --weights-root and call /update_weights_from_disk, as slime does \
    with `--update-weight-transport disk --update-weight-disk-dir DIR` and none of its other update options";
const VLLM_REMEDY: &str = "train a LoRA adapter, as TRL does with a `peft_config`, and start this server with \
    --enable-lora and --weights-root; or call /update_weights_from_disk";

#[rustfmt::skip]
const SGLANG_ROUTES: [&str; 10] = [
    "/init_weights_update_group", "/update_weights_from_distributed", "/destroy_weights_update_group",
    "/update_weights_from_tensor", "/update_weights_from_ipc", "/begin_weight_update", "/end_weight_update",
    "/load_lora_adapter_from_tensors", "/pull_weights", "/post_process_weights",
];
const VLLM_ROUTES: [&str; 4] =
    ["/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"];

pub fn routes() -> impl Iterator<Item = Route> {
    let all =
        SGLANG_ROUTES.map(|path| (path, SGLANG_REMEDY)).into_iter().chain(VLLM_ROUTES.map(|path| (path, VLLM_REMEDY)));
    all.map(|(path, remedy)| {
        let refuse = async move || {
            let message = format!("{path} is not supported, since weights are read only from disk; {remedy}");
            // slime waits for NCCL's rendezvous before it reads the answer, so its user may see only this line.
            tracing::warn!("{message}");
            ApiError::new(StatusCode::BAD_REQUEST, message)
        };
        Route::post(path, refuse, "Always refused: weights are updated only from disk")
    })
}
