pkg_check_modules(fuse REQUIRED IMPORTED_TARGET fuse3)

add_executable(madtun-agent
  caller_buffer.cpp main.cpp registrations.cpp sysfs.cpp tunnel_mux.cpp umad_node.cpp vf_channel.cpp)
target_link_libraries(madtun-agent
  PRIVATE madtun_sysfs madtun_umad_api madtun_tunnel_link madtun_program
    PkgConfig::fuse PkgConfig::systemd)
