"""Usage: load_llvms.py LIBLLVM PARTY...

Loads the parties in that order, with all their symbols global. Then compiles with each, and prints its name.
"""

import ctypes
import importlib
import os
import sys


def use_wavesmith(wavesmith):
    import numpy

    ones = numpy.ones((16, 16), "float16")
    # The emulator runs what LLVM compiled and LLD linked.
    assert (wavesmith.gemm(ones, ones, device="emu:gfx950") == 16).all()


def use_triton(triton):
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def store_one(to):
        triton.language.store(to, 1)

    source = triton.compiler.ASTSource(store_one, {"to": "*i32"})
    assert "global_store_dword" in triton.compile(source, GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]


def use_torch(torch):
    # Where PyTorch was built with LLVM, TorchScript uses it to fuse a function that has run a few times.
    function = torch.jit.CompilationUnit("def f(x):\n  return x * x + x\n").f
    for _ in range(3):
        assert (function(torch.ones(8)) == 2).all()
    if torch._C._llvm_enabled():
        assert "TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())


def use_llvm(llvm):
    def call(name, *arguments, gives=ctypes.c_void_p):
        function = getattr(llvm, "LLVM" + name)
        function.restype = gives
        result = function(*arguments)
        return ctypes.c_void_p(result) if gives is ctypes.c_void_p else result

    for part in ["TargetInfo", "Target", "TargetMC", "AsmPrinter"]:
        call("InitializeAMDGPU" + part)
    module, target, assembly, error = (ctypes.c_void_p() for _ in range(4))
    text, triple = b"define amdgpu_kernel void @empty() { ret void }", b"amdgcn-amd-amdhsa"
    source = call("CreateMemoryBufferWithMemoryRangeCopy", text, ctypes.c_size_t(len(text)), b"")
    call("ParseIRInContext", call("ContextCreate"), source, ctypes.byref(module), ctypes.byref(error))
    call("SetTarget", module, triple)
    call("GetTargetFromTriple", triple, ctypes.byref(target), ctypes.byref(error))
    machine = call("CreateTargetMachine", target, triple, b"gfx942", b"", 2, 0, 0)
    call("TargetMachineEmitToMemoryBuffer", machine, module, 0, ctypes.byref(error), ctypes.byref(assembly))
    assert b"s_endpgm" in call("GetBufferStart", assembly, gives=ctypes.c_char_p)


if __name__ == "__main__":
    library, *order = sys.argv[1:]
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    loaded = [
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL) if party == "llvm" else importlib.import_module(party)
        for party in order
    ]
    for party, handle in zip(order, loaded, strict=True):
        globals()["use_" + party](handle)
        print(party)
