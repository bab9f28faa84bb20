# The component `cm`: the steering module's source, for DKMS. Nothing here compiles it.

foreach(script postinst prerm)
  configure_file(packaging/debian-cm/${script}.in cm/${script} @ONLY)
endforeach()
configure_file(packaging/debian-cm/CPackCm.cmake.in CPackCm.cmake @ONLY)
configure_file(kernel/dkms.conf.in cm/dkms.conf @ONLY)

block()
  set(component COMPONENT cm EXCLUDE_FROM_ALL)
  set(source_directory src/madtun-cm-${PROJECT_VERSION})
  install(DIRECTORY kernel/ DESTINATION ${source_directory} ${component}
    FILES_MATCHING PATTERN "*.[ch]" PATTERN Kbuild)
  install(FILES ${PROJECT_BINARY_DIR}/cm/dkms.conf DESTINATION ${source_directory} ${component})
  install(FILES kernel/modules-load.conf
    DESTINATION lib/modules-load.d RENAME madtun-cm.conf ${component})
  install(FILES LICENSE
    DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/madtun-cm-dkms RENAME copyright ${component})
endblock()
