# An install must succeed where the native image kernel cannot be built, and CMake cannot survive a failed compile. So
# the kernel is a build of its own, run from here, and the wheel gets either the module or the reason why it has none.
cmake_minimum_required(VERSION 3.19)
project(feedline LANGUAGES NONE)

set(package feedline_server/kernels)
set(build "${CMAKE_BINARY_DIR}/native")
file(REMOVE_RECURSE "${build}")

set(settings -G "${CMAKE_GENERATOR}" -DCMAKE_BUILD_TYPE=Release)
foreach(name
    CMAKE_CXX_COMPILER CMAKE_CXX_FLAGS CMAKE_MAKE_PROGRAM CMAKE_OSX_ARCHITECTURES CMAKE_OSX_DEPLOYMENT_TARGET
    CMAKE_PREFIX_PATH CMAKE_TOOLCHAIN_FILE JPEG_INCLUDE_DIR JPEG_LIBRARY JPEG_ROOT Python_EXECUTABLE Python_INCLUDE_DIR)
  if(NOT "${${name}}" STREQUAL "")
    string(REPLACE ";" "\\;" value "${${name}}")
    list(APPEND settings "-D${name}=${value}")
  endif()
endforeach()

execute_process(
  COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_SOURCE_DIR}/server/native" -B "${build}" ${settings}
  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT failed)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" --build "${build}" --config Release
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
endif()
message(STATUS "${log}")

if(NOT failed)
  file(GLOB module "${build}/_native*.so")
  install(PROGRAMS ${module} DESTINATION ${package})
  # NVRTC compiles these when a server starts on a GPU. They must be the ones that the module was built with.
  install(DIRECTORY server/native/device DESTINATION ${package})
  return()
endif()

if(log MATCHES "CMake Error[^\n]*\n(( +[^\n]+\n)+)")
  string(REGEX REPLACE "[ \n]+" " " reason "${CMAKE_MATCH_1}")
elseif(log MATCHES "[^\n]*error: [^\n]*")
  set(reason "it did not compile: ${CMAKE_MATCH_0}")
else()
  set(reason "its build failed, as `pip install -v` shows")
endif()
string(STRIP "${reason}" reason)
message(WARNING "Feedline is installed without its native image kernel: ${reason}")
file(WRITE "${CMAKE_BINARY_DIR}/build_failure.txt" "${reason}\n")
install(FILES "${CMAKE_BINARY_DIR}/build_failure.txt" DESTINATION ${package})
