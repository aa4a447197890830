//! A naive reference implementation of the pipeline, in f64 and with a full sort. Tests compare the real one with it.

use serde_json::Value;

/// Tokens with their logits or their probabilities.
type Row = Vec<(u32, f64)>;

/// Returns the tokens that survive truncation with their probabilities, best first. Returns `None` if a cutoff is so
/// close to a token that rounding could decide it either way.
pub fn distribution(
    logits: &[f32],
    num_valid_ids: usize,
    request: &Value,
    prompt: &[u32],
    output: &[u32],
    is_breaker: impl Fn(u32) -> bool,
) -> Option<Row> {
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
        let history =
            recent(&history, Some(number("dry_window", 0.0) as usize).filter(|&size| size > 0).unwrap_or(usize::MAX));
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
    if row.is_empty() { Some(row) } else { truncate(row, request) }
}

fn softmax(row: &[(u32, f64)], temperature: f64) -> Row {
    let weight = |logit: f64| ((logit - row[0].1) / temperature).exp();
    let total: f64 = row.iter().map(|&(_, logit)| weight(logit)).sum();
    row.iter().map(|&(id, logit)| (id, weight(logit) / total)).collect()
}

fn entropy(probabilities: &[(u32, f64)]) -> f64 {
    probabilities.iter().filter(|(_, p)| *p > 0.0).map(|(_, p)| -p * p.ln()).sum()
}

/// The length of the shortest prefix whose probabilities pass `share`.
fn prefix_length(probabilities: &[(u32, f64)], share: f64) -> Option<usize> {
    let masses =
        Vec::from_iter(probabilities.iter().scan(0.0, |mass, (_, p)| Some(*mass + p).inspect(|sum| *mass = *sum)));
    masses
        .iter()
        .all(|mass| (mass - share).abs() >= 1e-6)
        .then(|| masses.iter().take_while(|&&mass| mass < share).count() + 1)
}

/// The number of tokens whose probability is at least `floor`.
fn count_above(probabilities: &[(u32, f64)], floor: f64) -> Option<usize> {
    let is_clear = probabilities.iter().all(|(_, p)| (p / floor - 1.0).abs() > 1e-5);
    is_clear.then(|| probabilities.iter().filter(|(_, p)| *p >= floor).count())
}

/// `row` has the logits after the penalties, best first. XTC's probability must be 0 or 1.
fn truncate(mut row: Row, request: &Value) -> Option<Row> {
    let number = |name: &str, off: f64| request[name].as_f64().unwrap_or(off);
    let (base, best) = (number("temperature", 1.0), row[0].1);
    if base < 1e-5 {
        return Some(vec![(row[0].0, 1.0)]);
    }
    let apply_temperature = |row: &Row| {
        let (range, size) = (number("dynatemp_range", 0.0), row.len() as f64);
        let share = (entropy(&softmax(row, 1.0)) / size.ln()).powf(number("dynatemp_exponent", 1.0));
        let lowest = (base - range).max(0.0);
        let temperature = if range > 0.0 && size > 1.0 { lowest + (base + range - lowest) * share } else { base };
        // A low temperature magnifies the rounding of the entropy.
        (range == 0.0 || temperature > 0.04).then_some(temperature)
    };
    if number("mirostat", 0.0) == 2.0 {
        let temperature = apply_temperature(&row)?;
        row.truncate(count_above(&softmax(&row, temperature), 2f64.powf(-2.0 * number("mirostat_tau", 5.0)))?.max(1));
        return Some(softmax(&row, temperature));
    }
    if number("top_n_sigma", 0.0) > 0.0 {
        let mean = row.iter().map(|(_, logit)| logit).sum::<f64>() / row.len() as f64;
        let deviation = (row.iter().map(|(_, logit)| (logit - mean).powi(2)).sum::<f64>() / row.len() as f64).sqrt();
        let floor = best - number("top_n_sigma", 0.0) * deviation;
        if row.iter().any(|&(_, logit)| logit != best && (logit - floor).abs() < 1e-6) {
            return None;
        }
        row.retain(|&(_, logit)| logit >= floor);
    }
    let is_last = request["temperature_last"] == true;
    let temperature = if is_last { 1.0 } else { apply_temperature(&row)? };
    if number("top_k", 0.0) > 0.0 {
        row.truncate(number("top_k", 0.0) as usize);
    }
    if number("typical_p", 1.0) < 1.0 {
        let mut order = softmax(&row, temperature);
        let entropy = entropy(&order);
        let distance = |&(_, p): &(u32, f64)| (-p.ln() - entropy).abs();
        order.sort_by(|a, b| distance(a).total_cmp(&distance(b)).then(a.0.cmp(&b.0)));
        let length = prefix_length(&order, number("typical_p", 1.0))?.min(order.len());
        let last = &order[length - 1];
        if order.iter().any(|other| other.1 != last.1 && (distance(other) - distance(last)).abs() < 1e-5) {
            return None;
        }
        row.retain(|(id, _)| order[..length].iter().any(|kept| kept.0 == *id));
    }
    if number("top_p", 1.0) < 1.0 {
        row.truncate(prefix_length(&softmax(&row, temperature), number("top_p", 1.0))?);
    }
    let best = row[0].1;
    row.retain(|(_, logit)| ((logit - best) / temperature).exp() >= number("min_p", 0.0));
    if number("top_a", 0.0) > 0.0 {
        let probabilities = softmax(&row, temperature);
        row.truncate(count_above(&probabilities, number("top_a", 0.0) * probabilities[0].1.powi(2))?);
    }
    if number("xtc_probability", 0.0) == 1.0 {
        let count = count_above(&softmax(&row, temperature), number("xtc_threshold", 0.1))?;
        let removed = Vec::from_iter(row.drain(..count));
        let spared = removed.iter().find(|(_, logit)| *logit == removed[count - 1].1);
        row.splice(..0, spared.copied());
    }
    let temperature = if is_last { apply_temperature(&row)? } else { temperature };
    Some(softmax(&row, temperature))
}
