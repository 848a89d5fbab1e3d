#include "interpose/settings/settings.h"

#include <boost/test/unit_test.hpp>
#include <csignal>

using namespace spillway;

namespace {

Settings read(std::vector<const char*> environment) {
  environment.push_back(nullptr);
  return Settings::read(environment.data());
}

size_t bytes(const char* text) { return parse_size(text).value().of(1000); }

}  // namespace

BOOST_AUTO_TEST_SUITE(settings)

BOOST_AUTO_TEST_CASE(sizes_take_every_spelling) {
  BOOST_TEST(bytes("0") == 0U);
  BOOST_TEST(bytes("4096 B") == 4096U);
  BOOST_TEST(bytes("512M") == 512 * MiB);
  BOOST_TEST(bytes("1.5GiB") == 1536 * MiB);
  BOOST_TEST(bytes("4Gi") == 4 * GiB);
  BOOST_TEST(bytes(" 2 gb\t") == 2 * GiB);
  BOOST_TEST(bytes("0.5G") == 512 * MiB);
  BOOST_TEST(bytes(".25k") == 256U);
  BOOST_TEST(bytes("08G") == 8 * GiB);
  BOOST_TEST(bytes("1T") == 1024 * GiB);
  BOOST_TEST(bytes("50%") == 500U);
  BOOST_TEST(bytes("2.5 %") == 25U);
  BOOST_TEST(bytes("18446744073709551615") == unlimited);
}

BOOST_AUTO_TEST_CASE(rules_keep_their_order_and_their_patterns_case) {
  const Settings settings = read({"SPILLWAY_RULES= Persistent : libCudnn* ,resident:*/my lib/*,"});
  BOOST_REQUIRE(settings.problems.empty() && settings.rules.size() == 2);
  BOOST_TEST(
      (settings.rules[0].mode == Mode::persistent && settings.rules[0].pattern == "libCudnn*"));
  BOOST_TEST((!settings.rules[1].mode && settings.rules[1].pattern == "*/my lib/*"));
}

BOOST_AUTO_TEST_CASE(one_bad_rule_is_refused_with_all_the_others) {
  for (const std::string value : {"libx*", "persistent", "persistent:", ":libx*", "forever:libx*",
                                  ",", "auto:liba*,libb*", "auto:liba* dedicated:libb*"}) {
    const Settings settings = read({("SPILLWAY_RULES=" + value).c_str()});
    BOOST_TEST((settings.problems.size() == 1 && settings.rules.empty()), value);
  }
}

BOOST_AUTO_TEST_CASE(durations_take_every_spelling_and_bad_ones_are_refused) {
  const std::map<const char*, long> good{{"30", 30'000},        {"10ms", 10},    {"0.1", 100},
                                         {" 1.5 MIN ", 90'000}, {"5m", 300'000}, {"2h", 7'200'000},
                                         {"1d", 86'400'000},    {"3 sec", 3000}};
  for (const auto& [text, milliseconds] : good)
    BOOST_TEST(parse_duration(text).value().count() == milliseconds);
  for (const char* text : {"", "0", "9ms", "-1", "s", "1,5s", "5 parsecs", "1h30m", "366d",
                           "99999999999999999999999d"}) {
    BOOST_TEST(!parse_duration(text), text);
  }
}

BOOST_AUTO_TEST_CASE(a_depth_is_a_small_whole_number) {
  BOOST_TEST((read({"SPILLWAY_STACKS= 128"}).stacks == 128U));
  BOOST_TEST((!read({}).stacks && !read({"SPILLWAY_STACKS=Auto"}).stacks));
  BOOST_TEST((read({"SPILLWAY_STACKS=0"}).stacks == 0U));
  BOOST_TEST(read({"SPILLWAY_STACKS=Off"}).problems.empty());
  for (const char* entry : {"SPILLWAY_STACKS=129", "SPILLWAY_STACKS=-1", "SPILLWAY_STACKS=on"}) {
    BOOST_TEST((read({entry}).problems.size() == 1 && !read({entry}).stacks), entry);
  }
}

BOOST_AUTO_TEST_CASE(bad_sizes_are_refused) {
  for (const char* text :
       {"", "-1", "+1", "4Q", "G", ".", "1.2.3G", "1.5", "1,5G", "1e3", "0x10", "4GG", "4 G B",
        "4ib", "101%", "%", "nan", "18446744073709551616", "16384P"}) {
    BOOST_TEST(!parse_size(text).has_value(), '"' << text << "\" was accepted");
  }
  BOOST_TEST(!parse_size(std::string(6000, '9') + '.' + std::string(6000, '9') + 'G').has_value());
}

BOOST_AUTO_TEST_CASE(signals_go_by_name_or_number) {
  BOOST_TEST(parse_signal("usr1").value() == SIGUSR1);
  BOOST_TEST(parse_signal(" SIGHUP ").value() == SIGHUP);
  BOOST_TEST(parse_signal("12").value() == 12);
  BOOST_TEST(parse_signal("RTMIN+3").value() == SIGRTMIN + 3);
  for (const char* text : {"KILL", "9", "STOP", "SEGV", "0", "32", "65", "-1", "RTMIN+99", "sig"}) {
    BOOST_TEST(!parse_signal(text).has_value(), '"' << text << "\" was accepted");
  }
}

BOOST_AUTO_TEST_CASE(an_empty_value_means_the_default) {
  const Settings settings = read({"SPILLWAY_POOL=", "SPILLWAY_SIGNAL=  ", "SPILLWAY_NOPE=", "A=b"});
  BOOST_TEST(settings.problems.empty());
  BOOST_CHECK(settings.pool == Pooling::adaptive && settings.spill == SpillChoice::automatic);
  BOOST_CHECK(!settings.device_limit && !settings.headroom && settings.log == LogLevel::warn);
  BOOST_TEST(settings.spill_limit.of(10) == 5U);
  BOOST_TEST(settings.signal.value() == SIGUSR2);
  BOOST_TEST(settings.report.value() == "spillway-%h-%p.json");
}

BOOST_AUTO_TEST_CASE(words_ignore_case_and_paths_keep_it) {
  const Settings settings = read({"SPILLWAY_POOL= Exclusive ", "SPILLWAY_SPILL=PINNED",
                                  "SPILLWAY_SIGNAL=Off", "SPILLWAY_REPORT=Out/R-%r.json"});
  BOOST_TEST(settings.problems.empty());
  BOOST_CHECK(settings.pool == Pooling::exclusive && settings.spill == SpillChoice::pinned);
  BOOST_CHECK(!settings.signal);
  BOOST_TEST(settings.report.value() == "Out/R-%r.json");
}

BOOST_AUTO_TEST_CASE(every_setting_refuses_a_bad_value_by_name_and_falls_back) {
  for (const Setting& setting : settings_table()) {
    const std::string entry = std::string(setting.variable) + "=%z";
    const Settings settings = read({entry.c_str()});
    BOOST_REQUIRE_EQUAL(settings.problems.size(), 1);
    BOOST_TEST(settings.problems[0].what.starts_with(setting.variable));
    BOOST_TEST(settings.problems[0].what.ends_with(setting.accepts));
    BOOST_CHECK(settings.in_force == read({}).in_force);
    BOOST_CHECK(settings.signal && settings.report);
  }
}

BOOST_AUTO_TEST_SUITE_END()
