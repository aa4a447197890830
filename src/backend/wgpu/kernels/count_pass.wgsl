// Ends every compute pass, so that the host can tell whether the system has aborted one.

@group(0) @binding(0) var<storage, read_write> finished_passes: u32;

@compute @workgroup_size(1)
fn main() {
    finished_passes += 1u;
}
