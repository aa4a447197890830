//! Finds a GPU, and tells what it can do and how much memory it has.

use anyhow::{Context, Result};
use wgpu::{Backends, CooperativeScalarType, DeviceType, Features};

use super::geometry::Matrices;

#[derive(Clone)]
pub struct Adapter(pub(super) wgpu::Adapter);

impl Adapter {
    /// Cards come first, then integrated GPUs, and software drivers last.
    fn all(backends: Backends) -> Vec<Self> {
        let flags = wgpu::InstanceFlags::empty();
        let descriptor =
            wgpu::InstanceDescriptor { backends, flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let mut adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        adapters.into_iter().map(Self).collect()
    }

    #[cfg(feature = "metal")]
    pub fn metal() -> Result<Self> {
        Self::all(Backends::METAL).into_iter().next().context("wgpu finds no Metal device")
    }

    pub fn is_shared_with_host(&self) -> bool {
        let info = self.0.get_info();
        info.backend == wgpu::Backend::Metal || matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu)
    }

    /// Names the GPU and the software that turns our source into its instructions. On a Mac, that is the system.
    pub(super) fn describe(&self) -> String {
        let info = self.0.get_info();
        let software = match info.backend {
            wgpu::Backend::Metal => format!("macos {}", sysinfo::System::os_version().unwrap_or_default()),
            _ => format!("{} {}", info.driver, info.driver_info),
        };
        let text = format!("{} {software}", info.name).to_lowercase();
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.');
        Vec::from_iter(words.filter(|word| !word.is_empty())).join("-")
    }

    /// The largest square cooperative matrices with f16 factors and f32 sums, if the GPU has any.
    pub(super) fn matrices(&self) -> Option<Matrices> {
        let offered = self.0.cooperative_matrix_properties();
        let is_offered = |&size: &u32| {
            offered.iter().any(|one| {
                [one.m_size, one.n_size, one.k_size] == [size; 3]
                    && (one.ab_type, one.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let size = [16, 8].into_iter().find(is_offered)? as usize;
        // The widest subgroup of any Mac that has matrices is 32, whatever wgpu says of Metal as a whole.
        let info = self.0.get_info();
        let max_lanes = if info.backend == wgpu::Backend::Metal { 32 } else { info.subgroup_max_size as usize };
        (self.0.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) && max_lanes <= 64)
            .then_some(Matrices { size, max_lanes })
    }
}

#[cfg(feature = "vulkan")]
impl Adapter {
    pub fn vulkan(index: usize) -> Result<Self> {
        let all = Self::all(Backends::VULKAN);
        anyhow::ensure!(
            !all.is_empty(),
            "there is no Vulkan device; check the driver with vulkaninfo or use --device cpu"
        );
        let adapter = all.get(index).with_context(|| {
            let names = all.iter().enumerate().map(|(index, adapter)| format!("vulkan:{index} ({})", adapter.name()));
            format!("there is no vulkan:{index}; use {}", Vec::from_iter(names).join(" or "))
        })?;
        adapter.vulkan_memory().map(|_| adapter.clone())
    }

    pub fn name(&self) -> String {
        self.0.get_info().name
    }

    pub fn is_software(&self) -> bool {
        self.0.get_info().device_type == DeviceType::Cpu
    }

    /// The free and the total bytes of the GPU's largest heap. A driver without `VK_EXT_memory_budget` cannot tell what
    /// is in use, and is refused.
    pub fn vulkan_memory(&self) -> Result<(usize, usize)> {
        use ash::vk;
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the adapter's handles are only used for a query, whose extension the device has.
        unsafe {
            let adapter = self.0.as_hal::<wgpu::hal::api::Vulkan>().context("the adapter is not Vulkan's")?;
            anyhow::ensure!(
                adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME),
                "the driver of {:?} lacks VK_EXT_memory_budget; update it or use --device cpu",
                self.name()
            );
            let instance = adapter.shared_instance().raw_instance();
            instance.get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties);
        }
        let memory = properties.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (index, heap) = own.max_by_key(|(_, heap)| heap.size).context("the device has no memory of its own")?;
        Ok((budget.heap_budget[index].saturating_sub(budget.heap_usage[index]) as usize, heap.size as usize))
    }
}
