//! The routes of embedding models and classifiers.

mod cl100k;
mod classify;
mod embeddings;
mod input;

pub use cl100k::prepare as prepare_embeddings;

use super::route::Route;

pub fn routes() -> [Route; 2] {
    [
        Route::post("/v1/embeddings", embeddings::embed, "Embed texts")
            .with_request::<embeddings::EmbeddingsRequest>()
            .with_response::<embeddings::Embeddings>(),
        Route::post("/classify", classify::classify, "Score texts for each of a classifier's labels")
            .with_request::<classify::ClassifyRequest>()
            .with_response::<classify::Classifications>(),
    ]
}
