"""The kernel language, which writes LLVM IR, and the toolchain that compiles it."""
