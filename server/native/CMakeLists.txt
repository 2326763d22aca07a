# The data path, `_data`, and the native image kernel, `_native`. The CMakeLists.txt at the root runs this as a build of
# its own, and shows users its errors.
cmake_minimum_required(VERSION 3.19)
project(feedline_native LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "no working C++ compiler was found")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "Python's headers were not found")
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

function(add_module name folder)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  # Left to itself, nanobind would compile the loops for size and strip the names that a profiler shows.
  nanobind_add_module(${name} NOMINSIZE NOSTRIP ${sources})
  target_compile_options(${name} PRIVATE -Wall -Wextra)
endfunction()

find_package(Threads REQUIRED)
add_module(_data "${PROJECT_SOURCE_DIR}/data")
target_link_libraries(_data PRIVATE Threads::Threads)

option(WITH_KERNEL "Build the image kernel, which needs libjpeg-turbo" ON)
if(NOT WITH_KERNEL)
  return()
endif()

# Homebrew keeps jpeg-turbo under opt/, and conda under the active environment.
list(APPEND CMAKE_SYSTEM_PREFIX_PATH /opt/homebrew/opt/jpeg-turbo /usr/local/opt/jpeg-turbo $ENV{CONDA_PREFIX})
find_package(JPEG)
if(NOT JPEG_FOUND)
  message(FATAL_ERROR "libjpeg-turbo's headers and library were not found")
endif()

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
check_cxx_source_compiles([[
  #include <cstdio>
  #include <jpeglib.h>
  static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2001000, "");
  int main() { return jpeg_skip_scanlines(nullptr, 0); }
]] JPEG_IS_TURBO)
if(NOT JPEG_IS_TURBO)
  message(FATAL_ERROR "${JPEG_LIBRARY} is not libjpeg-turbo 2.1 or later")
endif()

add_module(_native "${PROJECT_SOURCE_DIR}")
target_link_libraries(_native PRIVATE JPEG::JPEG)
