//! Lets only the best of a request's judged prompts go on. They wait with their pages until all have been judged.

use std::collections::HashMap;
use std::sync::Arc;

use super::request::FinishReason;
use super::scheduler::Scheduler;
use super::sequence_state::SequenceState;

pub fn settle(scheduler: &mut Scheduler<SequenceState>, weight_version: &Arc<str>) {
    for index in (0..scheduler.sequences().len()).rev() {
        let sequence = &scheduler.sequences()[index];
        if !sequence.entry.is_parked && sequence.state.contest.as_ref().is_some_and(|entry| entry.margin.is_some()) {
            scheduler.park(index);
        }
    }
    let mut contests: HashMap<_, Vec<_>> = HashMap::new();
    for sequence in scheduler.sequences() {
        if let Some(entry) = &sequence.state.contest {
            let standing = (entry.margin, entry.index, entry.top_n);
            contests.entry(Arc::clone(&sequence.state.request_id)).or_default().push((standing, sequence));
        }
    }
    for mut entries in contests.into_values() {
        let is_decided = entries.iter().all(|((margin, ..), _)| margin.is_some());
        entries.retain(|((margin, ..), _)| margin.is_some());
        entries.sort_by(|(a, _), (b, _)| b.0.partial_cmp(&a.0).expect("margins are finite").then(a.1.cmp(&b.1)));
        for (place, ((.., top_n), sequence)) in entries.into_iter().enumerate() {
            if place >= top_n {
                sequence.abort(&FinishReason::Abort, weight_version);
            } else if is_decided {
                (sequence.entry.is_parked, sequence.state.contest) = (false, None);
            }
        }
    }
    scheduler.retain(SequenceState::is_open);
}
