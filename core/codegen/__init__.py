"""From loops to LLVM IR and object code."""
