//! A naive reference implementation of the pipeline, in f64 and with a full sort. Tests compare the real one with it.

use serde_json::Value;

/// Returns the tokens that survive truncation with their probabilities, best first. Returns `None` if a cutoff is so
/// close to a token that rounding could decide it either way.
pub fn distribution(
    logits: &[f32],
    num_valid_ids: usize,
    request: &Value,
    prompt: &[u32],
    output: &[u32],
    is_breaker: impl Fn(u32) -> bool,
) -> Option<Vec<(u32, f64)>> {
    let number = |name: &str, off: f64| request[name].as_f64().unwrap_or(off);
    let history = [prompt, output].concat();
    let window = Some(number("repetition_penalty_window", 0.0) as usize).filter(|&size| size > 0).unwrap_or(usize::MAX);
    let recent = |tokens: &[u32], size: usize| tokens[tokens.len().saturating_sub(size)..].to_vec();

    let adjusted = |id: u32| {
        let mut logit = f64::from(logits[id as usize]);
        if recent(&history, window).contains(&id) {
            let penalty = number("repetition_penalty", 1.0);
            logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
        }
        let count = recent(output, window).iter().filter(|&&token| token == id).count() as f64;
        logit -= number("presence_penalty", 0.0) * count.min(1.0) + number("frequency_penalty", 0.0) * count;
        let last = recent(output, 256);
        for n in (3..=5).filter(|&n| last.len() >= n) {
            let ngram = [&last[last.len() - (n - 1)..], &[id]].concat();
            logit -= number("lz_penalty", 0.0)
                * ((n - 2) * last.windows(n).filter(|earlier| *earlier == ngram).count()) as f64;
        }
        let matched = |at: usize| {
            (1..=at)
                .take_while(|&back| {
                    history[at - back] == history[history.len() - back] && !is_breaker(history[at - back])
                })
                .count()
        };
        let longest = (0..history.len()).filter(|&at| history[at] == id).map(matched).max().unwrap_or(0) as f64;
        if longest >= number("dry_allowed_length", 2.0) {
            logit -= number("dry_multiplier", 0.0)
                * number("dry_base", 1.75).powf(longest - number("dry_allowed_length", 2.0));
        }
        // The pipeline's logits are f32, and that rounding decides which tokens tie.
        f64::from((logit + request["logit_bias"][id.to_string()].as_f64().unwrap_or(0.0)) as f32)
    };
    let is_allowed =
        |id: &u32| request["allowed_token_ids"].as_array().is_none_or(|ids| ids.contains(&Value::from(*id)));
    let mut row: Vec<(u32, f64)> = (0..num_valid_ids as u32)
        .filter(is_allowed)
        .map(|id| (id, adjusted(id)))
        .filter(|(_, logit)| logit.is_finite())
        .collect();
    row.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap().then(a.0.cmp(&b.0)));
    let (temperature, Some(&(best_id, best))) = (number("temperature", 1.0), row.first()) else { return Some(row) };
    if temperature < 1e-5 {
        return Some(vec![(best_id, 1.0)]);
    }
    let is_close = |a: f64, b: f64| (a - b).abs() < 1e-6;
    let probabilities = |row: &[(u32, f64)]| {
        let total: f64 = row.iter().map(|(_, logit)| ((logit - best) / temperature).exp()).sum();
        row.iter().map(|&(id, logit)| (id, ((logit - best) / temperature).exp() / total)).collect::<Vec<_>>()
    };

    if number("top_n_sigma", 0.0) > 0.0 {
        let mean = row.iter().map(|(_, logit)| logit).sum::<f64>() / row.len() as f64;
        let deviation = (row.iter().map(|(_, logit)| (logit - mean).powi(2)).sum::<f64>() / row.len() as f64).sqrt();
        let floor = best - number("top_n_sigma", 0.0) * deviation;
        if row.iter().any(|&(_, logit)| logit != best && is_close(logit, floor)) {
            return None;
        }
        row.retain(|&(_, logit)| logit >= floor);
    }
    if number("top_k", 0.0) > 0.0 {
        row.truncate(number("top_k", 0.0) as usize);
    }
    if number("top_p", 1.0) < 1.0 {
        let masses: Vec<f64> = probabilities(&row)
            .iter()
            .scan(0.0, |mass, (_, probability)| Some(*mass + probability).inspect(|sum| *mass = *sum))
            .collect();
        if masses.iter().any(|&mass| is_close(mass, number("top_p", 1.0))) {
            return None;
        }
        row.truncate(masses.iter().take_while(|&&mass| mass < number("top_p", 1.0)).count() + 1);
    }
    row.retain(|(_, logit)| ((logit - best) / temperature).exp() >= number("min_p", 0.0));
    Some(probabilities(&row))
}
