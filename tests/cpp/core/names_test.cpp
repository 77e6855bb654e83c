#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "sprat/activation.h"
#include "sprat/activations.h"
#include "sprat/router.h"
#include "sprat/scheme.h"

namespace sprat::core_test {
namespace {

TEST(Names, DescribeSchemesThatHaveNoShortName) {
  EXPECT_EQ(to_string(Scheme{
                .code = Code::Int3, .group_size = 32, .zero_points = true, .act_order = true}),
            "int3-g32-asym-actorder");
  EXPECT_EQ(to_string(Scheme{.code = Code::Int8}), "int8-channel");
  EXPECT_EQ(to_string(Scheme{.code = Code::Int4, .block_rows = 0, .input{InputFormat::Type::Int8}}),
            "int4-tensor-a8");
  EXPECT_EQ(to_string(Scheme{.code = Code::F16}), "fp16");
}

TEST(Names, DescribeInputFormats) {
  EXPECT_EQ(to_string(InputFormat{}), "none");
  EXPECT_EQ(to_string(InputFormat{.type = InputFormat::Type::E2M1,
                                  .scaling = InputFormat::Scaling::PerGroup,
                                  .scale_type = InputFormat::ScaleType::E4M3,
                                  .group_size = 16}),
            "e2m1 per group of 16, e4m3 scales");
}

TEST(Names, ParseWhatTheyPrint) {
  for (const char* name : {"auto", "wide", "declared", "int8"}) {
    EXPECT_EQ(to_string(parse_activations(name)), name);
  }
  EXPECT_ERROR(parse_activations("fp8"), "unknown activations 'fp8'");
  EXPECT_EQ(integer_code(3), Code::Int3);
  EXPECT_ERROR(integer_code(5), "5-bit");
}

TEST(Names, OfActivationsIncludeThoseInConfigs) {
  for (const char* name : {"silu", "gelu", "gelu_tanh", "gpt_oss", "relu2", "situ"}) {
    EXPECT_EQ(to_string(parse_activation(name).kind), name);
  }
  EXPECT_EQ(parse_activation("gpt_oss").limit, 7);
  EXPECT_EQ(parse_activation("swish"), Activation{});
  EXPECT_EQ(parse_activation("gelu_pytorch_tanh"), parse_activation("gelu_tanh"));
  EXPECT_EQ(parse_activation("gelu_new"), parse_activation("gelu_tanh"));
  EXPECT_EQ(parse_activation("relu_squared"), parse_activation("relu2"));
  EXPECT_ERROR(parse_activation("relu"), "unknown activation 'relu'");
  EXPECT_EQ(parse_scoring("sqrtsoftplus"), Scoring::SqrtSoftplus);
  EXPECT_ERROR(parse_scoring("tanh"), "unknown scoring 'tanh'");
}

}  // namespace
}  // namespace sprat::core_test
