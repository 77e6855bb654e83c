sprat_component(reference linear.cpp moe.cpp router.cpp)
