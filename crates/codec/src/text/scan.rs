//! Finds bytes 64 at a time. Cells are short, so a `memchr` call for each would cost more than the rest of the work.

use wide::u8x16;

const BLOCK_BYTES: usize = 64;

/// For each block of `text`, its offset and a bit for each byte that is one of `needles`.
#[inline(always)]
pub fn compute_masks<const N: usize>(text: &[u8], needles: [u8; N]) -> impl Iterator<Item = (usize, u64)> {
    text.chunks(BLOCK_BYTES).enumerate().map(move |(index, chunk)| {
        let mask = match chunk.try_into() {
            Ok(block) => compute_block_mask(block, needles),
            _ => chunk.iter().enumerate().fold(0, |mask, (bit, byte)| mask | u64::from(needles.contains(byte)) << bit),
        };
        (index * BLOCK_BYTES, mask)
    })
}

#[inline(always)]
fn compute_block_mask<const N: usize>(block: &[u8; BLOCK_BYTES], needles: [u8; N]) -> u64 {
    block.as_chunks::<16>().0.iter().enumerate().fold(0, |mask, (index, lane)| {
        let lane = u8x16::from_array(*lane);
        let hits = needles.iter().fold(u8x16::ZERO, |hits, needle| hits | lane.simd_eq(u8x16::splat(*needle)));
        mask | u64::from(hits.to_bitmask()) << (16 * index)
    })
}

/// The offset of each set bit.
#[inline(always)]
pub fn iter_offsets((block_offset, mut mask): (usize, u64)) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(block_offset + bit as usize)
    })
}

/// Returns the index of the first `needle` in `lane`, or 16 if there is none.
#[inline(always)]
pub fn find_byte(lane: &[u8; 16], needle: u8) -> usize {
    (u8x16::from_array(*lane).simd_eq(u8x16::splat(needle)).to_bitmask() | 1 << 16).trailing_zeros() as usize
}

/// Appends the first `length` bytes of `text`. A short prefix uses one fixed-size copy instead of a `memcpy` call.
#[inline(always)]
pub fn append_prefix(buffer: &mut Vec<u8>, text: &[u8], length: usize) {
    match text.first_chunk::<32>() {
        Some(block) if length <= block.len() => {
            buffer.extend_from_slice(block);
            buffer.truncate(buffer.len() - block.len() + length);
        }
        _ => buffer.extend_from_slice(&text[..length]),
    }
}
