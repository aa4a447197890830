fn main() -> std::process::ExitCode {
    sconce::main()
}
