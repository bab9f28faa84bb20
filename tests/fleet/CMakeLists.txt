add_library(fleet_model STATIC fleet.cpp model_sa.cpp)
target_link_libraries(fleet_model PUBLIC madtun_demux)
madtun_test(fleet_test SOURCES fleet_test.cpp USES fleet_model)

add_executable(simulate_fleet simulate_fleet.cpp)
target_link_libraries(simulate_fleet PRIVATE fleet_model)
set_target_properties(simulate_fleet PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(benchmarks simulate_fleet)
