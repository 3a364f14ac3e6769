# Installs what find_package(narrowgauge) needs, as the component "library".
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/narrowgauge)

install(TARGETS narrowgauge EXPORT narrowgauge LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
if(TARGET narrowgauge_soname)
  install(TARGETS narrowgauge_soname LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
endif()
install(FILES include/narrowgauge.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} COMPONENT library)
# The library has no public dependency, so the exported target is the whole package.
install(EXPORT narrowgauge NAMESPACE narrowgauge:: FILE narrowgaugeConfig.cmake DESTINATION ${package_dir}
        COMPONENT library)
write_basic_package_version_file(narrowgaugeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/narrowgaugeConfigVersion.cmake DESTINATION ${package_dir} COMPONENT library)
