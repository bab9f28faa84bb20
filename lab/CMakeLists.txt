add_library(madtun_sim_link OBJECT sim/sim_link.cpp sim/sim_records.cpp sim/sim_slot.cpp)
target_link_libraries(madtun_sim_link PUBLIC madtun_mad madtun_os)
madtun_umad_preload(madtun-sim USES madtun_sim_link)

add_executable(madtun-relay kernel/relay.cpp kernel/rmpp.cpp)
target_link_libraries(madtun-relay PRIVATE madtun_sim_link)
