//! The versions of the driver and of the libraries that this process has loaded.

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::{driver, nvrtc};

/// A CUDA version, as major and minor.
type Version = (u32, u32);

fn split(version: u32) -> Version {
    (version / 1000, version % 1000 / 10)
}

fn driver_version() -> Result<Version> {
    let mut version = 0;
    // SAFETY: the call writes one integer, and needs no context.
    unsafe { driver::sys::cuDriverGetVersion(&raw mut version) }.result()?;
    Ok(split(version as u32))
}

fn nvrtc_version() -> Result<Version> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers.
    unsafe { nvrtc::sys::nvrtcVersion(&raw mut major, &raw mut minor) }.result()?;
    Ok((major as u32, minor as u32))
}

/// Fails if the driver is too old for the PTX of our kernels, which the loaded NVRTC writes.
pub fn check_driver_for_nvrtc() -> Result<()> {
    check(driver_version()?, nvrtc_version()?, "the NVRTC that is loaded", "put an older NVRTC on the library path")
}

/// Fails if the driver is too old for the PTX of candle's kernels, which this build's toolkit wrote.
pub fn check_driver_for_candle() -> Result<()> {
    let build = split(driver::sys::CUDA_VERSION);
    check(driver_version()?, build, "the portable back end of this build", "rebuild with an older toolkit")
}

fn check(driver: Version, needed: Version, user: &str, remedy: &str) -> Result<()> {
    let [has, needs] = [driver, needed].map(|(major, minor)| format!("{major}.{minor}"));
    ensure!(
        driver >= needed,
        "the NVIDIA driver supports CUDA {has}, but {user} needs {needs}; update the driver, {remedy}, or use \
         --device cpu"
    );
    Ok(())
}

/// The release of a loaded library, from its file's name, as in `libcuda.so.580.65.06`.
pub fn library_release(library: &str) -> String {
    release_in(&std::fs::read_to_string("/proc/self/maps").unwrap_or_default(), library).unwrap_or("unknown").into()
}

fn release_in<'a>(maps: &'a str, library: &str) -> Option<&'a str> {
    maps.lines().find_map(|line| line.split_once(&format!("/{library}.so."))?.1.split(' ').next())
}

/// The CUDA version that the driver supports, and its release.
pub fn describe_driver() -> Result<String> {
    driver_version().map(|(major, minor)| format!("{major}.{minor}-r{}", library_release("libcuda")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_named_with_what_needs_a_newer_one() {
        let message = check(split(12_040), (12, 10), "NVRTC", "wait").unwrap_err().to_string();
        assert!(message.contains("CUDA 12.4, but NVRTC needs 12.10; update the driver"), "{message}");
        assert!(check(split(13_010), (13, 0), "", "").is_ok() && check(split(13_000), (12, 9), "", "").is_ok());
    }

    #[test]
    fn a_release_is_read_from_the_mapped_file() {
        let maps = "7f00-7f01 r--p 00000000 fe:00 11 /usr/lib/libcublasLt.so.13.9\n\
                    7f02-7f03 r-xp 00000000 fe:00 12 /opt/my libs/libcublas.so.13.1.0.3 (deleted)\n";
        assert_eq!([release_in(maps, "libcublas"), release_in(maps, "libcuda")], [Some("13.1.0.3"), None]);
    }
}
