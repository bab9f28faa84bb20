# Every tree has the objects, so that lint knows them. Only scripts/fuzz links them, with clang.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL
  main.cpp neighbor.cpp router.cpp service.cpp tunnel.cpp ucma.cpp fuzz_environment.cpp)
target_link_libraries(fuzz_targets PUBLIC madtun_daemon router_test_harness ucma_test_harness)
target_compile_definitions(fuzz_targets PRIVATE MADTUN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

if(MADTUN_SANITIZE MATCHES fuzzer)
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE fuzz_targets)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
