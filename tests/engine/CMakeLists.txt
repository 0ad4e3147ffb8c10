# The engine's own tests, for the sanitizers: `make sanitize`.
cmake_minimum_required(VERSION 3.18...3.31)
project(roundel_engine_tests LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "address or thread")
add_compile_options(-O1 -g1 -Werror -D_GLIBCXX_ASSERTIONS)
if(SANITIZE STREQUAL "address")
  set(SANITIZE "address,undefined")
endif()
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SANITIZE})
endif()

include(../../csrc/engine.cmake)
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(engine_tests ${test_sources})
target_compile_options(engine_tests PRIVATE ${ROUNDEL_WARNINGS})
target_link_libraries(engine_tests PRIVATE roundel_engine)
