# The native image kernel. The CMakeLists.txt at the root runs this as a build of its own, and shows users its errors.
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

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Left to itself, nanobind would compile the pixel loops for size and strip the names that a profiler shows.
nanobind_add_module(_native NOMINSIZE NOSTRIP
  checksum.cpp colour.cpp convolve.cpp decoder.cpp entropy.cpp footprint.cpp gpu_module.cpp gpu_plan.cpp header.cpp
  huffman.cpp idct_avx2.cpp jpeg.cpp module.cpp orientation.cpp painter.cpp painter_module.cpp planes.cpp recipe.cpp
  render.cpp resample.cpp resample_avx2.cpp seek_index.cpp stream.cpp taps.cpp upsample.cpp walker.cpp warp.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE JPEG::JPEG)
