//! Writes the keywords of arrays.

use serde_json::{Value, json};

use super::definitions::resolve;
use super::shape::{Count, Shape};
use super::work::Outcome;
use super::writer::{Keywords, Writer, write_count};

/// `uniqueItems` is enforced by listing the orders in which the items can come, if there are no more than this.
const MAX_ORDERS: usize = 120;

/// All ways to take `length` different values one after another, unless they are too many.
fn orders(values: &[Value], length: usize) -> Option<Vec<Vec<&Value>>> {
    (0..length).try_fold(vec![Vec::new()], |orders, taken| {
        let longer = orders.iter().flat_map(|order: &Vec<&Value>| {
            values.iter().filter(|value| !order.contains(value)).map(|value| [&order[..], &[value]].concat())
        });
        (orders.len() * (values.len() - taken) <= MAX_ORDERS).then(|| longer.collect())
    })
}

impl<'a> Writer<'a> {
    pub fn arrays(&mut self, shape: &Shape<'a>) -> Outcome<Vec<Keywords>> {
        let (work, mut count, mut prefix) = (self.expander.work, shape.item_count, Vec::new());
        let ends = shape.items.iter().map(|(at, _)| if at.end == usize::MAX { at.start } else { at.end });
        let (prefix_length, mut rest) = (ends.max().unwrap_or(0), json!({}));
        for index in (0..count.max).take(prefix_length + 1) {
            match self.write(shape.item_terms(index, work)?)? {
                Value::Bool(false) => {
                    count.limit(0, index);
                    break;
                }
                item if index < prefix_length => prefix.push(item),
                item => rest = item,
            }
        }
        if count.min > count.max {
            return Ok(Vec::new());
        }
        if shape.is_unique && count.max > 1 {
            match self.unique_arrays(&rest, count).filter(|_| prefix.is_empty()) {
                Some(arrays) => return Ok(arrays),
                None => self.gaps.push(shape.blame(&["uniqueItems"])),
            }
        }
        Ok(vec![array(prefix, rest, count)])
    }

    fn unique_arrays(&self, item: &Value, mut count: Count) -> Option<Vec<Keywords>> {
        let (item, booleans) = (resolve(item, &self.definitions), vec![true.into(), false.into()]);
        let values = if item["type"] == "boolean" { &booleans } else { item["enum"].as_array()? };
        count.limit(0, values.len());
        let orders = orders(values, count.max)?;
        self.expander.work.spend(orders.len() * (8 * count.max + item.to_string().len() / 16)).ok()?;
        let write = |order: Vec<&Value>| {
            array(order.into_iter().map(|value| json!({ "enum": [value] })).collect(), json!({}), count)
        };
        Some(orders.into_iter().filter(|_| count.min <= count.max).map(write).collect())
    }
}

fn array(prefix: Vec<Value>, rest: Value, count: Count) -> Keywords {
    let mut keywords = Keywords::new();
    keywords.extend((!prefix.is_empty()).then(|| ("prefixItems".into(), prefix.into())));
    keywords.extend((rest != json!({})).then(|| ("items".into(), rest)));
    write_count(&mut keywords, "Items", count);
    keywords
}
