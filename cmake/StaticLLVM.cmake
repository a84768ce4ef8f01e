# Defines wavesmith_llvm: the static archives of LLVM and LLD 22, for the AMDGPU and NVPTX back ends.
# LLVM's own CMake package is not used, because distributions point its LLD targets at the shared libLLVM.

find_program(WAVESMITH_LLVM_CONFIG NAMES llvm-config-22 llvm-config)
if(NOT WAVESMITH_LLVM_CONFIG)
  message(FATAL_ERROR "Wavesmith needs LLVM 22. Run scripts/install-dependencies, or set WAVESMITH_LLVM_CONFIG.")
endif()

function(wavesmith_ask_llvm result)
  execute_process(COMMAND ${WAVESMITH_LLVM_CONFIG} ${ARGN}
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

wavesmith_ask_llvm(llvm_version --version)
if(NOT llvm_version MATCHES "^22\\.")
  message(FATAL_ERROR "Wavesmith needs LLVM 22, and ${WAVESMITH_LLVM_CONFIG} is ${llvm_version}. "
    "Run scripts/install-dependencies, or set WAVESMITH_LLVM_CONFIG.")
endif()
wavesmith_ask_llvm(llvm_includes --includedir)
wavesmith_ask_llvm(llvm_folder --libdir)
wavesmith_ask_llvm(llvm_names --link-static --libnames amdgpu nvptx passes lto dtlto option debuginfodwarf)
# Polly is named but not shipped as an archive; src/codegen/amdgpu/linker.cpp stands in for its entry point.
list(FILTER llvm_names EXCLUDE REGEX "Polly")
list(PREPEND llvm_names liblldELF.a liblldCommon.a)
list(TRANSFORM llvm_names PREPEND ${llvm_folder}/)

set(ZLIB_USE_STATIC_LIBS ${WAVESMITH_SELF_CONTAINED})
find_package(ZLIB REQUIRED)
if(WAVESMITH_SELF_CONTAINED)
  find_library(WAVESMITH_ZSTD libzstd.a REQUIRED)
else()
  find_library(WAVESMITH_ZSTD zstd REQUIRED)
endif()

add_library(wavesmith_llvm INTERFACE IMPORTED)
target_include_directories(wavesmith_llvm INTERFACE ${llvm_includes})
target_link_libraries(wavesmith_llvm INTERFACE ${llvm_names} ZLIB::ZLIB ${WAVESMITH_ZSTD})

# LLD calls the initialisers of every back end that LLVM was built with. Empty ones keep the others out.
wavesmith_ask_llvm(unused_back_ends --targets-built)
list(REMOVE_ITEM unused_back_ends AMDGPU NVPTX)
set(stand_ins "")
foreach(back_end IN LISTS unused_back_ends)
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    string(APPEND stand_ins "void LLVMInitialize${back_end}${part}(void) {}\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT unused_back_ends.c CONTENT "${stand_ins}")
set(WAVESMITH_UNUSED_BACK_ENDS ${CMAKE_CURRENT_BINARY_DIR}/unused_back_ends.c)

# See src/codegen/amdgpu/linker.cpp.
set(on_signal _ZN4llvm3sys18RemoveFileOnSignalENS_9StringRefEPNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE)
target_link_options(wavesmith_llvm INTERFACE
  "LINKER:--wrap=${on_signal}" "LINKER:--defsym=__wrap_${on_signal}=wavesmith_keep_signals")
