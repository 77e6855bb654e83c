# What `cmake --install` gives a C++ user: the library, its headers, and `find_package(sprat)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sprat)
set(private_folder ${CMAKE_INSTALL_LIBDIR}/sprat)

# libsprat is static, so its user links what it needs. PCRE2 may have been fetched, and goes along.
install(FILES ${sprat_pcre2_archive} DESTINATION ${private_folder} RENAME libpcre2-8.a)
target_link_libraries(sprat INTERFACE
  $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${private_folder}/libpcre2-8.a>
  $<INSTALL_INTERFACE:$<LINK_ONLY:OpenMP::OpenMP_CXX>>)
if(SPRAT_CUDA)
  target_link_libraries(sprat INTERFACE $<INSTALL_INTERFACE:$<LINK_ONLY:CUDA::cudart_static>>)
endif()

install(TARGETS sprat EXPORT sprat INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/sprat TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT sprat NAMESPACE sprat:: FILE sprat-targets.cmake DESTINATION ${package_folder})

configure_file(cmake/sprat-config.cmake.in sprat-config.cmake @ONLY)
write_basic_package_version_file(sprat-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sprat-config.cmake ${PROJECT_BINARY_DIR}/sprat-config-version.cmake
  DESTINATION ${package_folder})
