//! Lets tests run the kernels for cooperative matrices of 16 × 16 on a GPU that has only 8 × 8, as lavapipe does. Each
//! matrix becomes an array of its four quarters, row by row.

use regex::{Captures, Regex};

const MULTIPLY_QUARTERS: &str = "
fn multiply_quarters(a: Left, b: Right, c: Sums) -> Sums {
    return Sums(
        coopMultiplyAdd(a[1], b[2], coopMultiplyAdd(a[0], b[0], c[0])),
        coopMultiplyAdd(a[1], b[3], coopMultiplyAdd(a[0], b[1], c[1])),
        coopMultiplyAdd(a[3], b[2], coopMultiplyAdd(a[2], b[0], c[2])),
        coopMultiplyAdd(a[3], b[3], coopMultiplyAdd(a[2], b[1], c[3])),
    );
}
";

/// The pointer and the stride with which a quarter of a matrix is loaded or stored.
fn place_of(call: &Captures, quarter: usize) -> String {
    let (row, column) = (quarter / 2, quarter % 2);
    let (across, along) = if call["order"].is_empty() { (column, row) } else { (row, column) };
    // The matmul's stage holds vectors of four values.
    let along = along * if &call["buffer"] == "stage" { 2 } else { 8 };
    let (buffer, index, stride) = (&call["buffer"], &call["index"], &call["stride"]);
    format!("&{buffer}[{index} + {across}u * 8u * {stride} + {along}u], {stride}")
}

/// Rewrites a kernel for matrices of 16 × 16, and returns any other unchanged.
pub fn compose(text: String) -> String {
    if !text.contains("coop_mat16x16") {
        return text;
    }
    let place = r"&(?<buffer>\w+)\[(?<index>.*)\], (?<stride>\w+)\)";
    let [alias, load, store] = [
        r"alias (\w+) = coop_mat16x16(<.*>);".into(),
        format!(r"coopLoad(?<order>T?)<(?<type>\w+)>\({place}"),
        format!(r"coopStore(?<order>T?)\((?<matrix>.*), {place}"),
    ]
    .map(|pattern| Regex::new(&pattern).unwrap());
    let text = alias.replace_all(&text, "alias ${1}Quarter = coop_mat8x8$2; alias $1 = array<${1}Quarter, 4>;");
    let text = load.replace_all(&text, |call: &Captures| {
        let (order, name) = (&call["order"], &call["type"]);
        let quarters = [0, 1, 2, 3].map(|at| format!("coopLoad{order}<{name}Quarter>({})", place_of(call, at)));
        format!("{name}({})", quarters.join(", "))
    });
    let text = store.replace_all(&text, |call: &Captures| {
        let (order, matrix) = (&call["order"], &call["matrix"]);
        [0, 1, 2, 3].map(|at| format!("coopStore{order}({matrix}[{at}], {})", place_of(call, at))).join("; ")
    });
    text.replace("coopMultiplyAdd", "multiply_quarters") + MULTIPLY_QUARTERS
}
