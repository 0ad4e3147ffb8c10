cmake_minimum_required(VERSION 3.18...3.31)
project(roundel LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Roundel runs on Linux only.")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
include(csrc/engine.cmake)

file(GLOB bridge_sources CONFIGURE_DEPENDS csrc/bridges/*.cpp)
list(FILTER bridge_sources EXCLUDE REGEX "tensorflow_loader\\.cpp$")
file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN roundel ${python_sources} ${bridge_sources})
target_compile_options(_native PRIVATE ${ROUNDEL_WARNINGS})
target_link_libraries(_native PRIVATE roundel_engine ${CMAKE_DL_LIBS})
# A small operation finds the caches cold, so its time is mostly that of fetching code.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_optimize_as_a_whole LANGUAGES CXX)
foreach(target _native roundel_engine nanobind-static)
  set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${can_optimize_as_a_whole})
  target_compile_options(${target} PRIVATE -O2 -fno-plt)
endforeach()
# These loop over a tensor's elements, and take up to a third longer at -O2.
set_source_files_properties(csrc/engine/buffer.cpp csrc/engine/divergence.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
install(TARGETS _native LIBRARY DESTINATION roundel)

# tf.load_op_library only sees the ops of a library that it is the first to load.
add_library(_tensorflow_ops MODULE csrc/bridges/tensorflow_loader.cpp)
set_target_properties(_tensorflow_ops PROPERTIES PREFIX "")
target_compile_options(_tensorflow_ops PRIVATE ${ROUNDEL_WARNINGS})
target_link_libraries(_tensorflow_ops PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _tensorflow_ops LIBRARY DESTINATION roundel)
