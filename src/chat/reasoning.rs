//! What `reasoning_effort` does: the config file's `[reasoning]`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::fields::{FieldError, Fields};

const FIELD: &str = "reasoning_effort";
const OFF: &str = "none";
/// The levels that turn thinking on, with their default budgets.
const LEVELS: [(&str, Option<usize>); 6] = [
    ("minimal", Some(256)),
    ("low", Some(1024)),
    ("medium", Some(4096)),
    ("high", Some(16384)),
    ("xhigh", None),
    ("max", None),
];

pub struct ReasoningConfig {
    budgets: BTreeMap<String, usize>,
    /// What the template calls a level, where that differs.
    template_names: BTreeMap<String, String>,
}

fn check_level(field: &str, level: &str) -> Result<(), FieldError> {
    let levels = LEVELS.map(|(level, _)| level);
    match level == OFF || levels.contains(&level) {
        true => Ok(()),
        false => Err(FieldError::new(field, format!("the level must be {OFF}, {}, not {level:?}", levels.join(", ")))),
    }
}

impl ReasoningConfig {
    pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
        let mut budgets: BTreeMap<_, _> =
            LEVELS.into_iter().filter_map(|(level, budget)| Some((level.into(), budget?))).collect();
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
        // Templates that read the level raise on `none`.
        if let Some(name) = self.template_names.get(&level).or(Some(&level).filter(|_| level != OFF)) {
            variables.insert(FIELD.into(), name.as_str().into());
        }
        Ok(self.budgets.get(&level).copied())
    }
}
