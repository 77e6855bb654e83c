#pragma once

#include <gmock/gmock.h>

#include "sprat/error.h"

/// Expects `statement` to throw a `sprat::Error` whose message contains `message`.
#define EXPECT_ERROR(statement, message)             \
  EXPECT_THAT([&] { static_cast<void>(statement); }, \
              ::testing::ThrowsMessage<::sprat::Error>(::testing::HasSubstr(message)))
