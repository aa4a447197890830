//! Wrappers of candle calls that reject, on every device, the inputs that Metal would reject or misread. Tests on the
//! CPU then fail where a Mac would.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

pub fn matmul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    for operand in [left, right] {
        ensure!(operand.rank() <= 3, "Metal reads only one batch stride");
        ensure!(operand.is_contiguous() || operand.t()?.is_contiguous(), "Metal refuses row strides");
        ensure!(operand.elem_count() > 0, "Metal cannot launch an empty tensor");
    }
    Ok(left.matmul(right)?)
}

/// Gathers the rows `ids` of `table`. The id `u32::MAX` gives a row of zeros.
pub fn gather_rows(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    check_ids(ids)?;
    ensure!(table.is_contiguous(), "Metal gathers from contiguous tensors");
    Ok(table.index_select(ids, 0)?)
}

/// Overwrites rows of `table`. `ids` has the shape of `rows` and repeats each row's id across it.
pub fn scatter_rows(table: &Tensor, ids: &Tensor, rows: &Tensor) -> Result<()> {
    check_ids(ids)?;
    ensure!(table.is_contiguous() && rows.is_contiguous(), "Metal scatters contiguous tensors");
    Ok(table.scatter_set(ids, rows, 0)?)
}

fn check_ids(ids: &Tensor) -> Result<()> {
    ensure!(ids.dtype() == DType::U32 && ids.is_contiguous(), "Metal takes contiguous u32 ids");
    ensure!(ids.elem_count() > 0, "Metal cannot launch an empty tensor");
    Ok(())
}
