fn main() -> std::io::Result<()> {
    let output_directory = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    tonic_prost_build::configure()
        .file_descriptor_set_path(output_directory.join("descriptor.bin"))
        .compile_protos(&["coordinator.proto", "worker.proto"], &["."])
}
