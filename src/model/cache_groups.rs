//! Divides a model's attention layers into the groups of a [`CacheSpec`].

use std::cmp::Reverse;

use crate::backend::{AttentionShape, CacheSpec, Window};

/// Each group costs every sequence a page table, so there are no more than this.
const MAX_GROUPS: usize = 8;

pub struct CacheGroups {
    pub spec: CacheSpec,
    /// For each attention layer, its group and its index within a page of that group.
    pub places: Vec<[usize; 2]>,
}

impl CacheGroups {
    /// `windows` has the window of each attention layer. All groups have the same size, so the last group of each
    /// window may be padded. The size is the one at which a sequence of `context` tokens takes the least memory, which
    /// puts the padding in the sliding groups.
    pub fn new(shape: AttentionShape, windows: &[Window], context: usize) -> Self {
        let length = |window| if let Window::Sliding(size) = window { size } else { context };
        let mut kinds = windows.to_vec();
        kinds.sort_by_key(|&window| Reverse(length(window)));
        let kinds: Vec<_> = kinds.chunk_by(PartialEq::eq).map(|same| (same[0], same.len())).collect();
        let groups = |size: usize| {
            kinds.iter().flat_map(move |&(window, layers)| std::iter::repeat_n(window, layers.div_ceil(size)))
        };
        let memory = |size: usize| groups(size).map(length).fold(0, usize::saturating_add).saturating_mul(size);
        let sizes = (1..=windows.len()).rev().filter(|&size| groups(size).nth(MAX_GROUPS).is_none());
        let size = sizes.min_by_key(|&size| memory(size)).unwrap_or(windows.len());

        let spec = CacheSpec { shape: AttentionShape { layers: size, ..shape }, windows: groups(size).collect() };
        // Each window's layers fill its groups in order. The slots are counted through all groups.
        let mut filled = vec![0; spec.windows.len()];
        let place = |window: &Window| {
            let first = spec.windows.iter().take_while(|&other| other != window).count();
            let slot = first * size + filled[first];
            filled[first] += 1;
            [slot / size, slot % size]
        };
        let places = windows.iter().map(place).collect();
        Self { spec, places }
    }

    /// The layers in a group, without its padding.
    pub fn num_layers(&self, group: usize) -> usize {
        self.places.iter().filter(|place| place[0] == group).count()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn layers_form_few_groups_and_the_padding_goes_to_the_sliding_ones() {
        let shape = AttentionShape { layers: 0, query_heads: 1, kv_heads: 1, head_size: 2 };
        // Gemma 3 with 1B, 4B, 12B and 27B parameters, then a model without windows, and one with only windows.
        for (layers, period, size, groups) in
            [(26, 6, 4, 7), (34, 6, 5, 7), (48, 6, 8, 6), (62, 6, 10, 7), (32, 1, 32, 1), (32, 99, 32, 1)]
        {
            let window = |nth: usize| if nth.is_multiple_of(period) { Window::Full } else { Window::Sliding(1024) };
            let windows: Vec<_> = (1..=layers).map(window).collect();
            let CacheGroups { spec, places } = CacheGroups::new(shape, &windows, 131_072);
            assert_eq!((spec.shape.layers, spec.windows.len()), (size, groups));
            assert_eq!(spec.windows[0] == Window::Full, period <= layers);
            assert_eq!(places.iter().collect::<HashSet<_>>().len(), layers);
            assert!(
                places.iter().zip(windows).all(|(&[group, index], own)| spec.windows[group] == own && index < size)
            );
        }
    }
}
