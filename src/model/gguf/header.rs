//! Parses the header of one GGUF file: its metadata and the positions of its tensors. A count in the file may be wrong,
//! so no list is allocated before its items have been read.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::types::TensorType;

/// The largest real vocabularies take about a tenth of this limit and of [`MAX_VALUES`].
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 1 << 23;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_DIMENSIONS: u32 = 8;
const DEFAULT_ALIGNMENT: u64 = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    /// The dimensions in transformers' order, which is the reverse of the file's.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// The byte offset from the start of the file.
    pub offset: u64,
}

#[derive(Debug)]
pub struct Header {
    /// A string that is not UTF-8 becomes null, and a float that is not finite becomes a string.
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    /// Also checks that every tensor of a supported type lies within the file and overlaps no other tensor.
    pub fn read(input: impl Read, file_bytes: u64) -> Result<Self> {
        let mut reader = Reader { input, file_bytes, position: 0, values_left: MAX_VALUES };
        ensure!(reader.bytes().is_ok_and(|magic| magic == *b"GGUF"), "it does not start as a GGUF file does");
        let version = u32::from_le_bytes(reader.bytes()?);
        ensure!(matches!(version, 2 | 3), "its version is {version}, and only little-endian 2 and 3 are supported");
        let (tensor_count, key_count) = (reader.count("tensors", 24)?, reader.count("metadata keys", 13)?);
        ensure!(tensor_count <= MAX_TENSORS, "it claims {tensor_count} tensors");

        let mut metadata = Map::new();
        for _ in 0..key_count {
            let (key, value_type) = (reader.name()?, u32::from_le_bytes(reader.bytes()?));
            let value = reader.value(value_type, 0).with_context(|| format!("in the value of {key:?}"))?;
            ensure!(!metadata.contains_key(&key), "it has the key {key:?} twice");
            metadata.insert(key, value);
        }
        let mut tensors: Vec<_> = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;

        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment =
            alignment.filter(|bytes| bytes.is_power_of_two()).context("its alignment is no power of two")?;
        let data_start = reader.position.next_multiple_of(alignment);
        tensors.sort_by_key(|tensor| tensor.offset);
        let mut end = 0;
        for TensorInfo { name, shape, type_id, offset } in &mut tensors {
            ensure!(*offset >= end && offset.is_multiple_of(alignment), "the tensor {name:?} has an impossible offset");
            // A tensor of an unsupported type is refused when it is loaded, so its size does not matter here.
            let bytes = TensorType::from_id(*type_id).map_or(Ok(0), |known| known.bytes(shape));
            end = offset.saturating_add(bytes.with_context(|| format!("the tensor {name:?} has the shape {shape:?}"))?);
            let needed = data_start.saturating_add(end);
            ensure!(needed <= file_bytes, "it is cut short: the tensor {name:?} ends at byte {needed} of {file_bytes}");
            *offset += data_start;
        }
        Ok(Self { metadata, tensors })
    }
}

struct Reader<R> {
    input: R,
    file_bytes: u64,
    position: u64,
    values_left: u64,
}

impl<R: Read> Reader<R> {
    fn advance(&mut self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.file_bytes - self.position, "it is cut short in its header, at byte {}", self.file_bytes);
        self.position += bytes;
        ensure!(self.position <= MAX_HEADER_BYTES, "its header has over {} MiB", MAX_HEADER_BYTES >> 20);
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.advance(N as u64)?;
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads a count, and checks that the rest of the file can hold that many items of at least `item_bytes` each.
    fn count(&mut self, items: &str, item_bytes: u64) -> Result<u64> {
        let count = u64::from_le_bytes(self.bytes()?);
        let (left, size) = (self.file_bytes - self.position, self.file_bytes);
        ensure!(count <= left / item_bytes, "it is cut short, or wrongly claims {count} {items} in its {size} bytes");
        Ok(count)
    }

    fn string(&mut self) -> Result<Option<String>> {
        let length = self.count("bytes of text", 1)?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).ok())
    }

    fn name(&mut self) -> Result<String> {
        let at = self.position;
        self.string()?.filter(|name| name.len() <= 1024).with_context(|| format!("it has no name at byte {at}"))
    }

    fn value(&mut self, value_type: u32, depth: usize) -> Result<Value> {
        self.values_left = self.values_left.checked_sub(1).context("its metadata has too many values")?;
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match value_type {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            // An f32 is widened through its shortest decimal form, so that a temperature of 0.6 equals the 0.6 of a
            // request.
            6 => float(f32::from_le_bytes(self.bytes()?).to_string().parse()?),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 => {
                let (item_type, count) = (u32::from_le_bytes(self.bytes()?), self.count("items", 1)?);
                ensure!(depth < 4 && count <= self.values_left, "it claims {count} items at depth {depth}");
                (0..count).map(|_| self.value(item_type, depth + 1)).collect::<Result<_>>()?
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            other => bail!("a value has the unknown type {other}"),
        })
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, rank) = (self.name()?, u32::from_le_bytes(self.bytes()?));
        ensure!(rank <= MAX_DIMENSIONS, "the tensor {name:?} claims {rank} dimensions");
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, usize::try_from(u64::from_le_bytes(self.bytes()?))?);
        }
        let (type_id, offset) = (u32::from_le_bytes(self.bytes()?), u64::from_le_bytes(self.bytes()?));
        Ok(TensorInfo { name, shape, type_id, offset })
    }
}
