# The Debian package: an installation under /usr, and a configuration in /etc.

# The example's GUIDs must not reach a real fabric, so the package has its settings commented out.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS systemd/madtun.toml)
file(READ systemd/madtun.toml example)
string(REGEX REPLACE "\n([^#\n])" "\n#> \\1" example "\n${example}")
file(WRITE ${PROJECT_BINARY_DIR}/madtun.toml
  "# As shipped, this file sets nothing. Lines that start with \"#>\" are an example, not defaults.\n"
  "#${example}")
install(FILES ${PROJECT_BINARY_DIR}/madtun.toml DESTINATION /etc/madtun
  COMPONENT conffile EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_CMAKE_PROJECTS
  ${PROJECT_BINARY_DIR} madtun Unspecified / ${PROJECT_BINARY_DIR} madtun conffile /)
# With DESTDIR, the units get their final paths and not those of the staging directory.
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The madtun maintainers <madtun@localhost>")
set(CPACK_PACKAGE_DESCRIPTION
  "Gives each guest of a hypervisor a virtual port with its own GUID, P_Key table
and VLAN, on which unmodified management tools reach the real subnet manager.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ibverbs-providers, udev")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "infiniband-diags, madtun-cm-dkms, prometheus-node-exporter, python3")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst prerm postrm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${PROJECT_SOURCE_DIR}/packaging/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(${CMAKE_CURRENT_LIST_DIR}/PackageCm.cmake)
include(CPack)
