//! Maps `reasoning_effort` to template variables and a thinking budget, as the config file's `[reasoning]` sets them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::fields::{FieldError, Fields};

const FIELD: &str = "reasoning_effort";
const OFF: &str = "none";
const LEVELS: [&str; 7] = [OFF, "minimal", "low", "medium", "high", "xhigh", "max"];
const DEFAULT_BUDGETS: [(&str, usize); 4] = [("minimal", 256), ("low", 1024), ("medium", 4096), ("high", 16384)];

#[derive(serde::Serialize)]
pub struct ReasoningConfig {
    /// Each level's thinking budget in tokens. A level without an entry has no budget.
    budgets: BTreeMap<String, usize>,
    /// The chat template's name for each level that it spells differently.
    template_names: BTreeMap<String, String>,
}

fn check_level(field: &str, level: &str) -> Result<(), FieldError> {
    match LEVELS.contains(&level) {
        true => Ok(()),
        false => Err(FieldError::new(field, format!("the level must be {}, not {level:?}", LEVELS.join(", ")))),
    }
}

impl ReasoningConfig {
    pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
        let mut budgets = BTreeMap::from(DEFAULT_BUDGETS.map(|(level, budget)| (level.to_owned(), budget)));
        budgets.extend(fields.take_or("budgets", BTreeMap::<String, usize>::new())?);
        budgets.keys().try_for_each(|level| check_level("budgets", level))?;
        let template_names: BTreeMap<String, String> = fields.take_or("template_names", BTreeMap::new())?;
        template_names.keys().try_for_each(|level| check_level("template_names", level))?;
        fields.finish().map(|()| Self { budgets, template_names })
    }

    /// Sets the template's variables for the request's level, and returns that level's budget.
    pub(super) fn apply_effort(
        &self,
        level: Option<String>,
        variables: &mut Map<String, Value>,
    ) -> Result<Option<usize>, FieldError> {
        let Some(level) = level else { return Ok(None) };
        check_level(FIELD, &level)?;
        variables.insert("enable_thinking".into(), (level != OFF).into());
        // Templates that read the level raise an error on `none`, so it is passed only if it has been renamed.
        if let Some(name) = self.template_names.get(&level).or(Some(&level).filter(|_| level != OFF)) {
            variables.insert(FIELD.into(), name.as_str().into());
        }
        Ok(self.budgets.get(&level).copied())
    }
}
