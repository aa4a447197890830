//! Finds the tensors of a quantised linear module (AWQ, GPTQ, compressed-tensors, FP8 or MLX), checks their shapes, and
//! describes how they encode the weights.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;

use super::quantization_config::{QuantMethod, QuantizationConfig};
use super::shards::{RawTensor, RawTensors};
use super::unpack::{CodeLayout, Offsets, PackedMatrix, ZeroLayout};
use crate::backend::encoding::{MAX_BLOCK, Offset, Scheme};
use crate::backend::{DType, Region, StoredTensor};
use crate::model::weights::check_shape;

const WORD_BITS: usize = 32;

/// The tensor that holds a module's codes, its layout, and the bits of one code.
type Codes<'a> = (&'a RawTensor, CodeLayout, usize);

pub struct QuantizedModule<'a> {
    pub tensors: &'a RawTensors,
    pub name: &'a str,
    pub config: &'a QuantizationConfig,
}

impl QuantizedModule<'_> {
    fn find(&self, suffix: &str) -> Option<&RawTensor> {
        self.tensors.find(&format!("{}.{suffix}", self.name))
    }

    fn require(&self, suffix: &str) -> Result<&RawTensor> {
        self.tensors.require(&format!("{}.{suffix}", self.name))
    }

    /// Any one tensor of a quantised format is enough. A module that lacks the others then gives an error, and is not
    /// mistaken for a float module.
    pub fn is_quantized(&self) -> bool {
        let suffixes = ["qweight", "weight_packed", "scales", "weight_scale", "weight_scale_inv"];
        suffixes.iter().any(|suffix| self.find(suffix).is_some())
            || self.find("weight").is_some_and(|weight| weight.float_type().is_err())
    }

    pub fn open(&self, shape: [usize; 2]) -> Result<StoredTensor> {
        let (mut matrix, group_index) = match self.config.method {
            QuantMethod::Awq => (self.awq(shape)?, None),
            QuantMethod::Gptq { is_v1 } => (self.gptq(shape, is_v1)?, self.find("g_idx")),
            QuantMethod::Mlx => (self.mlx(shape)?, None),
            _ if self.find("weight_packed").is_some() => (self.pack_quantized(shape)?, self.find("weight_g_idx")),
            QuantMethod::CompressedTensors | QuantMethod::Fp8 => (self.int8_or_fp8(shape)?, self.find("weight_g_idx")),
        };
        let order = group_index.map(|index| input_order(index, shape[1], matrix.group_shape[1])).transpose()?;
        matrix.input_order = order.clone().filter(|order| !order.is_sorted());
        let (name, scheme) = (matrix.codes.name.clone(), matrix.scheme);
        Ok(StoredTensor::quantized(&name, matrix, scheme, &shape).with_input_order(order.unwrap_or_default()))
    }

    fn awq(&self, shape @ [outputs, inputs]: [usize; 2]) -> Result<PackedMatrix> {
        let codes = self.packed_tensor("qweight", [inputs, (4 * outputs).div_ceil(WORD_BITS)])?;
        self.with_zeros_by_group(shape, (codes, CodeLayout::Awq, 4), ZeroLayout::Awq)
    }

    fn gptq(&self, shape @ [outputs, inputs]: [usize; 2], is_v1: bool) -> Result<PackedMatrix> {
        let bits = self.code_bits("qweight", 0, inputs)?;
        let codes = self.packed_tensor("qweight", [(bits * inputs).div_ceil(WORD_BITS), outputs])?;
        self.with_zeros_by_group(shape, (codes, CodeLayout::Gptq, bits), ZeroLayout::Gptq { is_v1 })
    }

    /// AWQ and GPTQ have a row of scales and of zero points for each group.
    fn with_zeros_by_group(&self, shape: [usize; 2], codes: Codes, zero_layout: ZeroLayout) -> Result<PackedMatrix> {
        let ([outputs, _], (_, _, bits)) = (shape, codes);
        let scales = self.require("scales")?;
        let groups = scales.shape.first().copied().unwrap_or(0);
        check(scales, &[groups, outputs])?;
        let zeros = self.packed_tensor("qzeros", [groups, (bits * outputs).div_ceil(WORD_BITS)])?;
        let offsets = Offsets::ZeroPoints(zeros.region.clone(), zero_layout);
        self.matrix(shape, codes, (scales, [outputs, groups]), offsets)
    }

    /// Reads compressed-tensors' `pack-quantized` format.
    fn pack_quantized(&self, shape @ [outputs, inputs]: [usize; 2]) -> Result<PackedMatrix> {
        let bits = self.code_bits("weight_packed", 1, inputs)?;
        let codes = self.packed_tensor("weight_packed", [outputs, (bits * inputs).div_ceil(WORD_BITS)])?;
        let (scales, grid) = self.scales_by_row("weight_scale")?;
        let mut offsets = Offsets::None;
        if self.find("weight_zero_point").is_some() {
            let zeros = self.packed_tensor("weight_zero_point", [(bits * grid[0]).div_ceil(WORD_BITS), grid[1]])?;
            offsets = Offsets::ZeroPoints(zeros.region.clone(), ZeroLayout::RowsInWords);
        }
        self.matrix(shape, (codes, CodeLayout::Words, bits), (scales, grid), offsets)
    }

    /// Reads the formats that store one byte for each weight.
    fn int8_or_fp8(&self, shape: [usize; 2]) -> Result<PackedMatrix> {
        let codes = self.require("weight")?;
        check(codes, &shape)?;
        // Despite its name, `weight_scale_inv` is multiplied with the codes.
        let name = if self.find("weight_scale_inv").is_some() { "weight_scale_inv" } else { "weight_scale" };
        let (scales, grid) = self.scales_by_row(name)?;
        let (layout, offsets) = match (codes.dtype, self.find("weight_zero_point")) {
            (Dtype::F8_E4M3, _) => (CodeLayout::Fp8, Offsets::None),
            (Dtype::I8, None) => (CodeLayout::SignedBytes, Offsets::None),
            (Dtype::I8, Some(zeros)) => {
                check_type(zeros, &[Dtype::I8])?;
                check(zeros, &scales.shape)?;
                (CodeLayout::SignedBytes, Offsets::ZeroPoints(zeros.region.clone(), ZeroLayout::SignedBytes))
            }
            (other, _) => {
                bail!("the tensor {} is {other}; beside a scale, it must be I8 or F8_E4M3", codes.region.name)
            }
        };
        self.matrix(shape, (codes, layout, 8), (scales, grid), offsets)
    }

    fn mlx(&self, shape @ [outputs, inputs]: [usize; 2]) -> Result<PackedMatrix> {
        let bits = self.code_bits("weight", 1, inputs)?;
        let codes = self.packed_tensor("weight", [outputs, (bits * inputs).div_ceil(WORD_BITS)])?;
        let ((scales, grid), biases) = (self.scales_by_row("scales")?, self.require("biases")?);
        check(biases, &scales.shape)?;
        check_type(biases, &[scales.dtype])?;
        let offsets = Offsets::Floats(biases.clone());
        self.matrix(shape, (codes, CodeLayout::Words, bits), (scales, grid), offsets)
    }

    /// `grid` holds the number of scales along the outputs and along the inputs.
    fn matrix(
        &self,
        shape: [usize; 2],
        (codes, code_layout, bits): Codes,
        (scales, grid): (&RawTensor, [usize; 2]),
        offsets: Offsets,
    ) -> Result<PackedMatrix> {
        let name = &scales.region.name;
        let [Some(rows_per_scale), Some(columns_per_scale)] =
            [0, 1].map(|axis| self.group_size(shape[axis], grid[axis]))
        else {
            bail!("the tensor {name} has the shape {:?}, which does not fit weights of {shape:?}", scales.shape)
        };
        let block = if grid[1] == 1 { MAX_BLOCK } else { MAX_BLOCK.min(1 << columns_per_scale.trailing_zeros()) };
        ensure!(block >= 32, "the tensor {name} has groups of {columns_per_scale}; use a multiple of 32, such as 128");
        // An E8M0 scale is a power of two, which bf16 holds exactly.
        let is_exponent = code_layout == CodeLayout::Fp8 && matches!(scales.dtype, Dtype::F8_E8M0 | Dtype::U8);
        let float = if is_exponent { DType::BF16 } else { scales.float_type()? };
        let symmetric = Scheme::symmetric(if bits == 4 { "int4" } else { "int8" }, bits, block, float);
        let scheme = match offsets {
            _ if code_layout == CodeLayout::Fp8 => Scheme::fp8(block, float),
            Offsets::None => symmetric,
            Offsets::Floats(_) => symmetric.with_offset(symmetric.name, Offset::Block),
            Offsets::ZeroPoints(..) => symmetric.with_offset(symmetric.name, Offset::ZeroPoint),
        };
        let (codes, scales, group_shape) = (codes.region.clone(), scales.clone(), [rows_per_scale, columns_per_scale]);
        Ok(PackedMatrix { scheme, shape, codes, code_layout, input_order: None, scales, group_shape, offsets })
    }

    /// Returns the group size at which `count` groups cover `length`, if there is one.
    fn group_size(&self, length: usize, count: usize) -> Option<usize> {
        let named = self.config.group_sizes.iter().copied().find(|&size| length.div_ceil(size) == count);
        named.or_else(|| length.checked_div(count).filter(|size| size * count == length))
    }

    /// Returns the scales and their number along each axis. There may be one for the tensor, for each row, or for each
    /// group or block.
    fn scales_by_row(&self, suffix: &str) -> Result<(&RawTensor, [usize; 2])> {
        let scales = self.require(suffix)?;
        let grid = match scales.shape[..] {
            [] | [_] => [scales.shape.iter().product(), 1],
            [rows, columns] => [rows, columns],
            _ => bail!("the tensor {} has the shape {:?}, which is no matrix", scales.region.name, scales.shape),
        };
        Ok((scales, grid))
    }

    /// Infers the bits of a code from the number of words along `axis`, because a config may override the bits of
    /// single modules.
    fn code_bits(&self, suffix: &str, axis: usize, inputs: usize) -> Result<usize> {
        let RawTensor { region: Region { name, .. }, shape, .. } = self.require(suffix)?;
        let fits = |bits: &usize| shape.get(axis) == Some(&(bits * inputs).div_ceil(WORD_BITS));
        [4, 8].into_iter().find(fits).with_context(|| {
            format!("the tensor {name} has the shape {shape:?}, so its {inputs} inputs have neither 4 bits nor 8")
        })
    }

    fn packed_tensor(&self, suffix: &str, shape: [usize; 2]) -> Result<&RawTensor> {
        let tensor = self.require(suffix)?;
        check_type(tensor, &[Dtype::I32, Dtype::U32]).and(check(tensor, &shape)).map(|()| tensor)
    }
}

fn check(tensor: &RawTensor, shape: &[usize]) -> Result<()> {
    check_shape(&tensor.region.name, &tensor.shape, shape, "config.json")
}

fn check_type(tensor: &RawTensor, types: &[Dtype]) -> Result<()> {
    ensure!(types.contains(&tensor.dtype), "the tensor {} is {}, not {}", tensor.region.name, tensor.dtype, types[0]);
    Ok(())
}

/// Returns the inputs sorted by group. `index` is `g_idx`, which gives each input's group. With activation ordering
/// (`desc_act`), a group's inputs are not adjacent.
fn input_order(index: &RawTensor, inputs: usize, group_size: usize) -> Result<Vec<u32>> {
    check_type(index, &[Dtype::I32]).and(check(index, &[inputs]))?;
    let groups: Vec<u32> = index.region.read(0..inputs)?;
    let mut order: Vec<u32> = (0..inputs as u32).collect();
    order.sort_by_key(|&input| groups[input as usize]);
    let is_uniform = order.iter().enumerate().all(|(at, &input)| groups[input as usize] as usize == at / group_size);
    ensure!(is_uniform, "the tensor {} does not give each group {group_size} inputs", index.region.name);
    Ok(order)
}
