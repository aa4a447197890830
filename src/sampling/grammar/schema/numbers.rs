//! Bounds and divisors of numbers, and the forms of them that llguidance gets right.

use serde_json::{Map, Value};

/// llguidance reads a bound's whole part as an `i64`. This is the largest double that fits.
const LARGEST: f64 = 9_223_372_036_854_774_784.0;
/// It nests a group for each decimal place of a bound.
const SMALLEST: f64 = 1e-20;
/// Beyond this, a double may be the rounded value of another integer.
pub const LARGEST_EXACT: u64 = 1 << 53;
/// With more digits than this in a divisor, its remainders overflow.
const MAX_DIVISOR_DIGITS: u32 = 8;

#[derive(Clone, Copy)]
pub struct Bound {
    pub value: f64,
    pub is_exclusive: bool,
}

/// Each end is stored as a lower bound, the upper one negated, so that one piece of code serves both.
#[derive(Clone, Copy, Default)]
pub struct Interval([Option<Bound>; 2]);

impl Interval {
    pub fn limit(&mut self, Bound { value, is_exclusive }: Bound, is_lower: bool) {
        let (end, value) = if is_lower { (&mut self.0[0], value) } else { (&mut self.0[1], -value) };
        if end.is_none_or(|old| (value, is_exclusive) > (old.value, old.is_exclusive)) {
            *end = Some(Bound { value, is_exclusive });
        }
    }

    pub fn contains(self, number: f64) -> bool {
        let is_past = |end: Bound, number: f64| number > end.value || number == end.value && !end.is_exclusive;
        self.0.into_iter().zip([number, -number]).all(|(end, number)| end.is_none_or(|end| is_past(end, number)))
    }

    pub fn is_empty(self) -> bool {
        let [Some(low), Some(high)] = self.0 else { return false };
        low.value > -high.value || low.value == -high.value && (low.is_exclusive || high.is_exclusive)
    }

    /// The integers of the interval, between inclusive bounds.
    pub fn integers(self) -> Self {
        let round = |Bound { value, is_exclusive }| match value {
            _ if value.abs() > LARGEST_EXACT as f64 => value.next_up(),
            _ if is_exclusive => value.floor() + 1.0,
            _ => value.ceil(),
        };
        Self(self.0.map(|end| end.map(|end| Bound { value: round(end), is_exclusive: false })))
    }

    /// The only number in the interval, if its ends are equal.
    pub fn point(self) -> Option<f64> {
        let [Some(low), Some(high)] = self.0 else { return None };
        (low.value == -high.value).then_some(low.value)
    }

    /// The interval, and as intervals of their own those of its numbers that are a bound cut short, such as 0.9 below
    /// 0.95. llguidance would demand a further digit after them.
    pub fn with_short_ends(self) -> Vec<Self> {
        let bounds =
            self.0.into_iter().zip([1.0, -1.0]).filter_map(|(end, sign)| Some((sign * end?.value).to_string()));
        let cut_short = |bound: String| {
            let first = bound.find('.').map_or(bound.len(), |point| point + 2);
            Vec::from_iter((first..bound.len()).take(4).filter_map(|end| bound[..end].parse::<f64>().ok()))
        };
        let point = |value: f64| Self([value, -value].map(|value| Some(Bound { value, is_exclusive: false })));
        [self].into_iter().chain(bounds.flat_map(cut_short).filter(|&value| self.contains(value)).map(point)).collect()
    }

    /// The pieces that are left without the `excluded` numbers.
    pub fn without(mut self, excluded: &[f64]) -> Vec<Self> {
        let (mut excluded, mut pieces) = (excluded.to_vec(), Vec::new());
        excluded.sort_by(f64::total_cmp);
        for bound in excluded.into_iter().map(|value| Bound { value, is_exclusive: true }) {
            let mut below = self;
            below.limit(bound, false);
            pieces.push(below);
            self.limit(bound, true);
        }
        pieces.into_iter().chain([self]).collect()
    }

    /// The keywords for the part of the interval that llguidance can write, or `None` if there is no such part.
    pub fn keywords(mut self) -> Option<Map<String, Value>> {
        let inclusive = |value| Some(Bound { value, is_exclusive: false });
        for side in [0, 1] {
            let (Some(Bound { value, is_exclusive }), other) = (self.0[side], self.0[1 - side]) else { continue };
            let width = other.map_or(f64::INFINITY, |other| -other.value - value);
            if value < -LARGEST {
                self.0[side] = inclusive(-LARGEST);
            } else if value >= 1e17 && other.is_none() {
                self.0[1 - side] = inclusive(-LARGEST);
            } else if value != 0.0 && value.abs() < SMALLEST {
                self.0[side] = inclusive(value.signum().max(0.0) * SMALLEST);
            } else if is_exclusive && value >= 0.0 && value.fract() == 0.0 && width < 1.0 {
                // llguidance would allow the bound itself, as both ends have the same whole part.
                let step = libm::pow(10.0, libm::log10(width).floor().max(-20.0) - 9.0);
                self.0[side] = inclusive((value + step).max(value.next_up()));
            }
        }
        let names = [(["minimum", "exclusiveMinimum"], 1.0), (["maximum", "exclusiveMaximum"], -1.0)];
        let keywords = self.0.into_iter().zip(names).filter_map(|(end, (names, sign))| {
            let (name, value) = end.map(|end| (names[usize::from(end.is_exclusive)], sign * end.value + 0.0))?;
            Some((name.into(), if value.fract() == 0.0 { (value as i64).into() } else { value.into() }))
        });
        (!self.is_empty()).then(|| keywords.collect())
    }
}

/// A number's shortest spelling, as its digits and the count of its decimal places.
fn decimal(number: f64) -> Option<(u128, u32)> {
    let text = number.abs().to_string();
    Some((text.replace('.', "").parse().ok()?, text.split_once('.').map_or(0, |(_, places)| places.len() as u32)))
}

/// Scales two decimals to the same count of places.
fn aligned(left: (u128, u32), right: (u128, u32)) -> Option<(u128, u128, u32)> {
    let places = left.1.max(right.1);
    let scale = |(digits, own): (u128, u32)| digits.checked_mul(10_u128.checked_pow(places - own)?);
    Some((scale(left)?, scale(right)?, places))
}

pub fn is_multiple(number: f64, divisor: f64) -> bool {
    let exact = decimal(number).zip(decimal(divisor)).and_then(|(number, divisor)| aligned(number, divisor));
    exact.map_or(number % divisor == 0.0, |(number, divisor, _)| number.is_multiple_of(divisor))
}

/// The least common multiple of positive `divisors`, as a double from which llguidance reads the right digits.
pub fn common_multiple(divisors: &[f64]) -> Option<f64> {
    let (mut digits, mut places) = divisors.iter().try_fold(decimal(*divisors.first()?)?, |multiple, &divisor| {
        let (left, right, places) = aligned(multiple, decimal(divisor)?)?;
        let (mut common, mut rest) = (left, right);
        while rest != 0 {
            (common, rest) = (rest, common % rest);
        }
        Some(((left / common).checked_mul(right)?, places))
    })?;
    while places > 0 && digits.is_multiple_of(10) {
        (digits, places) = (digits / 10, places - 1);
    }
    if digits > 10_u128.pow(MAX_DIVISOR_DIGITS) || places > MAX_DIVISOR_DIGITS {
        return None;
    }
    // It multiplies by ten until the number is whole, which for 0.07 works only with a neighbouring double.
    let nearest = digits as f64 / 10_u128.pow(places) as f64;
    let candidates = [0, -1, 1, -2, 2].map(|offset| f64::from_bits(nearest.to_bits().wrapping_add_signed(offset)));
    candidates.into_iter().find(|&candidate| (0..places).fold(candidate, |value, _| value * 10.0) == digits as f64)
}
