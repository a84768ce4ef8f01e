; Kernels for test_run.py, in LLVM's IR so that they take no tool beyond those that the build needs.
target triple = "amdgcn-amd-amdhsa"

; Each thread copies a byte.
define amdgpu_kernel void @copy(ptr addrspace(1) %from, ptr addrspace(1) %to) {
  %i = call i32 @llvm.amdgcn.workitem.id.x()
  %source = getelementptr i8, ptr addrspace(1) %from, i32 %i
  %destination = getelementptr i8, ptr addrspace(1) %to, i32 %i
  %byte = load i8, ptr addrspace(1) %source
  store i8 %byte, ptr addrspace(1) %destination
  ret void
}

; Writes its arguments' bits, one to each 8 bytes.
define amdgpu_kernel void @echo(i32 %a, i64 %b, float %c, ptr addrspace(1) %d, ptr addrspace(1) %out) {
  %second = getelementptr i64, ptr addrspace(1) %out, i32 1
  %third = getelementptr i64, ptr addrspace(1) %out, i32 2
  %fourth = getelementptr i64, ptr addrspace(1) %out, i32 3
  store i32 %a, ptr addrspace(1) %out
  store i64 %b, ptr addrspace(1) %second
  store float %c, ptr addrspace(1) %third
  store ptr addrspace(1) %d, ptr addrspace(1) %fourth
  ret void
}

; Each thread adds 1 to its block's place in an array of [4][4][4].
define amdgpu_kernel void @census(ptr addrspace(1) %counts) {
  %x = call i32 @llvm.amdgcn.workgroup.id.x()
  %y = call i32 @llvm.amdgcn.workgroup.id.y()
  %z = call i32 @llvm.amdgcn.workgroup.id.z()
  %place = getelementptr [4 x [4 x i32]], ptr addrspace(1) %counts, i32 %z, i32 %y, i32 %x
  %old = atomicrmw add ptr addrspace(1) %place, i32 1 syncscope("agent") monotonic
  ret void
}

@slots = external addrspace(3) global [0 x i32], align 4

; Thread t of 128 passes t to thread t ^ 64 through dynamic shared memory, with a barrier if asked.
define amdgpu_kernel void @swap(ptr addrspace(1) %out, i32 %synchronise) {
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  %mine = getelementptr i32, ptr addrspace(3) @slots, i32 %t
  store i32 %t, ptr addrspace(3) %mine
  %asked = icmp ne i32 %synchronise, 0
  br i1 %asked, label %wait, label %read
wait:
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  br label %read
read:
  %other = xor i32 %t, 64
  %theirs = getelementptr i32, ptr addrspace(3) @slots, i32 %other
  %value = load i32, ptr addrspace(3) %theirs
  %place = getelementptr i32, ptr addrspace(1) %out, i32 %t
  store i32 %value, ptr addrspace(1) %place
  ret void
}
