#pragma once

// The whole C++ API.

#include "sprat/checkpoint.h"      // IWYU pragma: export
#include "sprat/error.h"           // IWYU pragma: export
#include "sprat/hybrid.h"          // IWYU pragma: export
#include "sprat/inspect.h"         // IWYU pragma: export
#include "sprat/kv_cache.h"        // IWYU pragma: export
#include "sprat/layouts.h"         // IWYU pragma: export
#include "sprat/linear.h"          // IWYU pragma: export
#include "sprat/moe.h"             // IWYU pragma: export
#include "sprat/quantize.h"        // IWYU pragma: export
#include "sprat/quantize_model.h"  // IWYU pragma: export
#include "sprat/reference.h"       // IWYU pragma: export
#include "sprat/router.h"          // IWYU pragma: export
#include "sprat/thread_pool.h"     // IWYU pragma: export
#include "sprat/verify.h"          // IWYU pragma: export
