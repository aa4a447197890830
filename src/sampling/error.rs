//! The errors that sampling a token can give.

use crate::budget::BudgetError;

/// Why no token could be sampled. The error fails only its own request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SamplingError {
    #[error("the model produced a logit that is not finite; with f16 weights, try --dtype bf16")]
    NotFinite,
    #[error("no token is left at output position {position}: all are excluded by {causes}")]
    NothingLeft { position: usize, causes: String },
    #[error(
        "`output_prefix_ids` has the token {id} at position {position}, where a grammar or a constraint excludes it"
    )]
    PrefixExcluded { position: usize, id: u32 },
    #[error("the grammar failed: {0}")]
    Grammar(String),
    #[error("the sampling masks pass the limit of {0} ids for one request (--max-mask-ids); truncate more")]
    MasksTooLarge(usize),
    #[error("the sampling masks of all open requests pass the limit of {0} ids (--max-total-mask-ids); try again")]
    MasksFillServer(usize),
    #[error(transparent)]
    Budget(#[from] BudgetError),
}
