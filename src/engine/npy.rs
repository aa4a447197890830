//! The header of numpy's `.npy` format, in which logit dumps and routes are written.

/// The header is padded to this size, as numpy's is, so it can be rewritten in place as rows are added.
pub const HEADER_BYTES: usize = 128;

/// The header of a row-major array with two or three dimensions. `dtype` is in numpy's notation, such as `<f4`.
pub fn header(dtype: &str, shape: &[usize]) -> Vec<u8> {
    let shape = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let description = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
    let width = HEADER_BYTES - 11;
    [b"\x93NUMPY\x01\x00", &(width as u16 + 1).to_le_bytes()[..], format!("{description:width$}\n").as_bytes()].concat()
}
