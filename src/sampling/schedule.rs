//! The sampling schedule: rules that change the settings by output position and by phase.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::phase::{Phase, Phases};
use super::phase_tracker::PhaseTracker;
use super::settings::{Overrides, Settings};
use crate::fields::{FieldError, Fields, Limit, wire};

wire! {
    pub struct ScheduleFields includes Overrides {
        /// Rules that change the settings by position and phase. A later rule wins.
        optional sampling_schedule: Vec<Fields> as Vec<ScheduleRule> = Vec::new();
        /// Decode the first token greedily, and sample the rest.
        optional greedy_first_token: bool = false;
    }
}

wire! {
    struct ScheduleRule includes Overrides {
        optional phase: Phase;
        /// `[start]` or `[start, end]` in output tokens, where `end` is exclusive. With a phase, positions count from
        /// each start of that phase.
        optional positions: Vec<usize>;
    }
}

struct Rule {
    /// The field or the flag that has made the rule.
    name: Arc<str>,
    phase: Option<Phase>,
    positions: Range<usize>,
    overrides: Overrides,
}

impl Rule {
    fn read(name: &str, mut fields: Fields, phases: Phases) -> Result<Self, FieldError> {
        let ScheduleRule { phase, positions } = ScheduleRule::take(&mut fields)?;
        if let Some(phase) = phase {
            phases.require(phase, "phase")?;
        }
        let positions = match positions.as_deref() {
            None => 0..usize::MAX,
            Some(&[start]) => start..usize::MAX,
            Some(&[start, end]) if start < end => start..end,
            Some(_) => {
                return Err(FieldError::new("positions", "must be [start], or [start, end] with start below end"));
            }
        };
        let overrides = Overrides::take(&mut fields)?;
        fields.finish()?;
        Ok(Self { name: name.into(), phase, positions, overrides })
    }

    fn greedy(name: &str, positions: Range<usize>) -> Self {
        let overrides = Overrides { temperature: Some(0.0), ..Overrides::default() };
        Self { name: name.into(), phase: None, positions, overrides }
    }

    fn applies(&self, position: usize, phase: Phase, in_phase: usize) -> bool {
        match self.phase {
            None => self.positions.contains(&position),
            Some(own_phase) => own_phase == phase && self.positions.contains(&in_phase),
        }
    }
}

pub struct Schedule {
    pub base: Settings,
    rules: Vec<Rule>,
}

impl Schedule {
    pub fn take(fields: &mut Fields, phases: Phases, max_rules: Limit) -> Result<Self, FieldError> {
        let mut base = Settings::default();
        Overrides::take(fields)?.apply(&mut base);
        let ScheduleFields { sampling_schedule: listed, greedy_first_token } = ScheduleFields::take(fields)?;
        max_rules.check("sampling_schedule", listed.len())?;
        let mut rules = Vec::new();
        for (index, rule) in listed.into_iter().enumerate() {
            let field = format!("sampling_schedule[{index}]");
            let rule = Rule::read(&field, rule, phases).map_err(|error| error.within(&field))?;
            if rule.overrides == Overrides::default() {
                return Err(FieldError::new(field, "sets nothing"));
            }
            rules.push(rule);
        }
        if greedy_first_token {
            rules.push(Rule::greedy("greedy_first_token", 0..1));
        }
        Ok(Self { base, rules })
    }

    /// Greedy decoding without penalties at every position.
    pub fn greedy() -> Self {
        let base = Settings { temperature: 0.0, ..Settings::default() };
        Self { base, rules: vec![Rule::greedy("--force-greedy", 0..usize::MAX)] }
    }

    /// Whether any of the first `length` positions could be sampled without truncation while in `phase`. If the model
    /// `has_phases`, a phase may start at any position. The settings change only at the edges of the rules' ranges, so
    /// only those positions are tested.
    pub fn may_be_untruncated(&self, phase: Phase, length: usize, has_phases: bool) -> bool {
        let edges = |of: Option<Phase>| -> BTreeSet<usize> {
            let rules = self.rules.iter().filter(|rule| rule.phase == of || !has_phases);
            let edges = rules.flat_map(|rule| [rule.positions.start, rule.positions.end]);
            edges.chain([0]).filter(|&at| at < length).collect()
        };
        let (output_edges, phase_edges) = (edges(None), edges(Some(phase)));
        output_edges.iter().zip(output_edges.iter().skip(1).chain([&length])).any(|(&start, &end)| {
            let mut in_phase = phase_edges.range(if has_phases { 0 } else { start }..end);
            in_phase.any(|&in_phase| self.resolve_at(start, phase, in_phase).is_untruncated())
        })
    }

    /// The settings for the position `ahead` tokens after `position`, assuming that the phase does not change.
    pub fn resolve(&self, position: usize, tracker: &PhaseTracker, ahead: usize) -> Cow<'_, Settings> {
        self.resolve_at(position + ahead, tracker.phase(), tracker.position + ahead)
    }

    /// The names of the rules that decide a setting at `position`, each with the settings that it decides.
    pub fn rules_in_force(&self, position: usize, tracker: &PhaseTracker) -> Vec<(Arc<str>, Vec<&'static str>)> {
        let (mut decided, mut in_force) = (BTreeSet::new(), Vec::new());
        for rule in self.rules.iter().rev().filter(|rule| rule.applies(position, tracker.phase(), tracker.position)) {
            let settings = Vec::from_iter(rule.overrides.names().filter(|name| decided.insert(*name)));
            if !settings.is_empty() {
                in_force.insert(0, (Arc::clone(&rule.name), settings));
            }
        }
        in_force
    }

    fn resolve_at(&self, position: usize, phase: Phase, in_phase: usize) -> Cow<'_, Settings> {
        let mut settings = Cow::Borrowed(&self.base);
        for rule in self.rules.iter().filter(|rule| rule.applies(position, phase, in_phase)) {
            rule.overrides.apply(settings.to_mut());
        }
        settings
    }
}
