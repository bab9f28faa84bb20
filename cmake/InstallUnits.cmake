# Included by the install script, since `cmake --install --prefix` decides the units' paths.
# It is given madtun_bindir, madtun_datadir and madtun_source.

get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
cmake_path(ABSOLUTE_PATH madtun_bindir BASE_DIRECTORY "${prefix}" OUTPUT_VARIABLE bindir)
cmake_path(ABSOLUTE_PATH madtun_datadir BASE_DIRECTORY "${prefix}" OUTPUT_VARIABLE datadir)

set(path "${datadir}/madtun/libvirt-hook-stub")
message(STATUS "Installing: $ENV{DESTDIR}${path}")
configure_file("${madtun_source}/integrations/libvirt/libvirt-hook-stub.in" "$ENV{DESTDIR}${path}" @ONLY)
list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${path}")

foreach(script prolog task-prolog epilog)
  set(path "${datadir}/madtun/slurm/${script}")
  message(STATUS "Installing: $ENV{DESTDIR}${path}")
  configure_file("${madtun_source}/integrations/slurm/${script}.in" "$ENV{DESTDIR}${path}" @ONLY
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${path}")
endforeach()

string(REPLACE "%" "%%" bindir "${bindir}")
# The sandbox must not hide the programs themselves.
set(protect_home yes)
if(bindir MATCHES "^/(home|root)/")
  set(protect_home read-only)
endif()

foreach(template systemd/madtund.service systemd/madtun-agent.service systemd/madtun-pci.service
    systemd/madtun-cdi.service integrations/prometheus/madtun-metrics.service)
  cmake_path(GET template FILENAME unit)
  cmake_path(APPEND prefix lib/systemd/system ${unit} OUTPUT_VARIABLE path)
  message(STATUS "Installing: $ENV{DESTDIR}${path}")
  configure_file("${madtun_source}/${template}.in" "$ENV{DESTDIR}${path}" @ONLY NO_SOURCE_PERMISSIONS)
  list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${path}")
endforeach()
