//! Lazy views of a checkpoint's tensors, from which the back ends load their weights.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use candle_core::{DType, Device, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::HalfType;
use super::encoding::{Decode, Encoding, QuantizedRows, Scheme, quantize};
use super::region::Region;

/// The number of weights that are converted at a time, which bounds the temporary memory of loading a tensor.
const SLAB_WEIGHTS: usize = 1 << 20;

#[derive(Clone)]
enum Source {
    Float(Region, DType),
    Quantized(Arc<dyn Decode>, Scheme),
}

/// A view of some rows of a checkpoint's tensor. Creating or slicing a view reads no data.
#[derive(Clone)]
pub struct StoredTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// The encoding in which a back end should hold the weights. It is the file's, unless [`StoredTensor::convert`]
    /// changed it.
    encoding: Encoding,
    source: Source,
    /// Row `r` of the view is row `first_row + r` of the source, or row `row_order[first_row + r]` if there is a row
    /// order.
    first_row: usize,
    row_order: Option<Arc<[usize]>>,
    /// The source's column `c` multiplies input `input_order[c]`.
    input_order: Option<Arc<[u32]>>,
}

impl StoredTensor {
    fn new(name: String, source: Source, encoding: Encoding, shape: &[usize]) -> Self {
        Self { name, shape: shape.into(), encoding, source, first_row: 0, row_order: None, input_order: None }
    }

    /// `dtype` is bf16, f16 or f32.
    pub fn float(region: Region, dtype: DType, shape: &[usize]) -> Self {
        Self::new(region.name.clone(), Source::Float(region, dtype), Encoding::Float(dtype), shape)
    }

    pub fn quantized(name: &str, decoder: impl Decode + 'static, scheme: Scheme, shape: &[usize]) -> Self {
        Self::new(name.into(), Source::Quantized(Arc::new(decoder), scheme), Encoding::Quantized(scheme), shape)
    }

    pub fn from_values(values: &[f32], shape: &[usize]) -> Self {
        Self::float(Region::in_memory(bytemuck::cast_slice(values).into()), DType::F32, shape)
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn columns(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Sets the encoding to which the weights are converted when a back end loads them. Weights that are already
    /// quantised cannot be quantised again.
    pub fn convert(&mut self, encoding: Encoding) {
        assert!(!encoding.is_quantized() || !self.encoding.is_quantized(), "{} is quantised already", self.name);
        self.encoding = encoding;
    }

    fn with_rows(&self, rows: usize) -> Self {
        Self { shape: [&[rows], &self.shape[1..]].concat(), ..self.clone() }
    }

    fn source_row(&self, row: usize) -> usize {
        self.row_order.as_ref().map_or(self.first_row + row, |order| order[self.first_row + row])
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, ..self.with_rows(rows.len()) }
    }

    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let order: Arc<[usize]> = rows.into_iter().map(|row| self.source_row(row)).collect();
        Self { first_row: 0, row_order: Some(Arc::clone(&order)), ..self.with_rows(order.len()) }
    }

    /// Declares that the file's column `c` multiplies input `order[c]`. `order` must be a permutation.
    pub fn with_input_order(self, order: Vec<u32>) -> Self {
        Self { input_order: (!order.is_sorted()).then(|| order.into()), ..self }
    }

    /// The permutation of the columns that [`StoredTensor::read_quantized`] returns, or `None` if they are in order.
    /// Codes cannot be moved out of their blocks, so the back end must permute the activations instead.
    pub fn input_order(&self) -> Option<&Arc<[u32]>> {
        self.input_order.as_ref().filter(|_| self.native_decoder().is_some())
    }

    /// The file's decoder, if the tensor is quantised in the file and has not been converted to another encoding.
    fn native_decoder(&self) -> Option<&dyn Decode> {
        match &self.source {
            Source::Quantized(decoder, scheme) if self.encoding == Encoding::Quantized(*scheme) => Some(&**decoder),
            _ => None,
        }
    }

    /// Returns the same tensor in a form that is cheap to read a few rows at a time. For some formats, this reads the
    /// whole tensor into memory.
    pub fn buffered(&self) -> Result<Self> {
        let Source::Quantized(decoder, scheme) = &self.source else { return Ok(self.clone()) };
        let decoder = decoder.buffered()?.unwrap_or_else(|| Arc::clone(decoder));
        Ok(Self { source: Source::Quantized(decoder, *scheme), ..self.clone() })
    }

    /// Splits the tensor into slices of rows that are small enough to convert at once.
    pub fn slabs(&self) -> Result<impl Iterator<Item = Self>> {
        let (buffered, rows) = (self.buffered()?, SLAB_WEIGHTS.div_ceil(self.columns()));
        Ok((0..self.rows()).step_by(rows).map(move |start| buffered.slice(start..buffered.rows().min(start + rows))))
    }

    /// Copies a range of a matrix's columns into memory. The file's codes are dequantised to f32 if the range starts
    /// inside a block, or if the inputs are permuted.
    pub fn read_columns(&self, columns: Range<usize>) -> Result<Self> {
        let shape = [self.rows(), columns.len()];
        if let Encoding::Quantized(scheme) = self.encoding
            && columns.start.is_multiple_of(scheme.block)
            && self.input_order().is_none()
        {
            let codes = self.read_quantized()?.select(0..self.rows(), columns);
            return Ok(Self::quantized(&self.name, codes, scheme, &shape));
        }
        let values = self.values()?;
        let values: Vec<f32> = values.chunks(self.columns()).flat_map(|row| &row[columns.clone()]).copied().collect();
        let encoding = if self.native_decoder().is_some() { Encoding::Float(DType::F32) } else { self.encoding };
        Ok(Self { encoding, ..Self::from_values(&values, &shape) })
    }

    /// The smallest range of source rows that contains every row of this view.
    fn covered_rows(&self) -> Range<usize> {
        let rows = || (0..self.rows()).map(|row| self.source_row(row));
        rows().min().unwrap_or(0)..rows().max().map_or(0, |last| last + 1)
    }

    fn read_floats<T: Pod>(&self, region: &Region) -> Result<Vec<T>> {
        let (covered, columns) = (self.covered_rows(), self.columns());
        let all = region.read(covered.start * columns..covered.end * columns)?;
        if self.row_order.is_none() {
            return Ok(self.restore_input_order(all));
        }
        let rows = (0..self.rows()).map(|row| &all[(self.source_row(row) - covered.start) * columns..][..columns]);
        Ok(self.restore_input_order(rows.collect::<Vec<_>>().concat()))
    }

    fn read_codes(&self, decoder: &dyn Decode) -> Result<QuantizedRows> {
        let covered = self.covered_rows();
        let all = decoder.decode(covered.clone())?;
        let rows = (0..self.rows()).map(|row| self.source_row(row) - covered.start);
        self.check_finite(if self.row_order.is_none() { all } else { all.select(rows, 0..self.columns()) })
    }

    fn restore_input_order<T: Copy>(&self, stored: Vec<T>) -> Vec<T> {
        let Some(order) = &self.input_order else { return stored };
        let mut restored = stored.clone();
        for (restored, stored) in restored.chunks_mut(order.len()).zip(stored.chunks(order.len())) {
            order.iter().zip(stored).for_each(|(&input, &value)| restored[input as usize] = value);
        }
        restored
    }

    /// The file's exact weights as f32, regardless of [`StoredTensor::convert`].
    pub fn values(&self) -> Result<Vec<f32>> {
        Ok(match &self.source {
            Source::Float(region, DType::BF16) => {
                self.read_floats::<u16>(region)?.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)).collect()
            }
            Source::Float(region, DType::F16) => self.read_floats::<f16>(region)?.to_f32_vec(),
            Source::Float(region, _) => self.read_floats(region)?,
            Source::Quantized(decoder, _) => self.restore_input_order(self.read_codes(&**decoder)?.dequantize()),
        })
    }

    /// The weights as f32, after any quantisation that [`StoredTensor::convert`] asked for. A back end that does not
    /// support the encoding loads these instead.
    fn encoded_values(&self) -> Result<Vec<f32>> {
        if self.encoding.is_quantized() && self.native_decoder().is_none() {
            return Ok(self.read_quantized()?.dequantize());
        }
        self.values()
    }

    /// Reads the weights as the raw bits of `half_type`.
    pub fn read_bits(&self, half_type: HalfType) -> Result<Vec<u16>> {
        if let Source::Float(region, dtype) = &self.source
            && *dtype == half_type.dtype()
            && !self.encoding.is_quantized()
        {
            return self.read_floats(region);
        }
        let values = self.encoded_values()?;
        let mut bits = vec![0; values.len()];
        half_type.narrow(&values, &mut bits);
        Ok(bits)
    }

    /// Reads the codes and scales of a tensor whose encoding is quantised. Float weights are quantised here.
    pub fn read_quantized(&self) -> Result<QuantizedRows> {
        match (self.native_decoder(), self.encoding) {
            (Some(decoder), _) => self.read_codes(decoder),
            (None, Encoding::Quantized(scheme)) => self.check_finite(quantize(scheme, &self.values()?, self.columns())),
            (None, Encoding::Float(_)) => unreachable!("{} is not quantised", self.name),
        }
    }

    fn check_finite(&self, rows: QuantizedRows) -> Result<QuantizedRows> {
        let is_finite = rows.floats.as_flattened().iter().fold(true, |all, float| all & float.is_finite());
        ensure!(is_finite, "the tensor {} has weights that are not finite in {}", self.name, rows.scheme.name);
        Ok(rows)
    }

    /// Reads the weights into a candle tensor of `dtype` on the host.
    pub fn read(&self, dtype: DType) -> Result<Tensor> {
        let slabs = self
            .slabs()?
            .map(|slab| Ok(Tensor::from_vec(slab.encoded_values()?, &slab.shape[..], &Device::Cpu)?.to_dtype(dtype)?));
        Ok(Tensor::cat(&slabs.collect::<Result<Vec<_>>>()?, 0)?)
    }
}

/// A linear layer in the checkpoint: a weight of shape `[outputs, inputs]`, and an optional bias.
#[derive(Clone)]
pub struct StoredLinear {
    pub weight: StoredTensor,
    pub bias: Option<StoredTensor>,
}

impl From<&StoredTensor> for StoredLinear {
    fn from(weight: &StoredTensor) -> Self {
        Self { weight: weight.clone(), bias: None }
    }
}
