# An install must succeed where the native modules cannot be built, and CMake cannot survive a failed compile. So they
# are a build of their own, run from here, and the wheel gets either the kernel or the reason why it has none.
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

# Sets `failed` and `log`.
function(build_target target with_kernel)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_SOURCE_DIR}/server/native" -B "${build}" ${settings}
            -DWITH_KERNEL=${with_kernel}
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failed)
    execute_process(
      COMMAND "${CMAKE_COMMAND}" --build "${build}" --config Release --target ${target}
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  message(STATUS "${log}")
  set(failed "${failed}" PARENT_SCOPE)
  set(log "${log}" PARENT_SCOPE)
endfunction()

# The data path needs no libjpeg, so it is installed even where the kernel is not.
build_target(_data OFF)
if(NOT failed)
  file(GLOB module "${build}/_data*.so")
  install(PROGRAMS ${module} DESTINATION feedline_server/storage)
  build_target(_native ON)
endif()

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
