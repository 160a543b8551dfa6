package com.nvidia.spark;

import java.util.Map;
import java.util.TreeMap;
import org.apache.spark.SparkContext;
import org.apache.spark.api.plugin.DriverPlugin;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.api.plugin.SparkPlugin;

/**
 * Stands in for the RAPIDS plugin, which needs a real card. It gets its settings by the same route: the driver's half
 * returns them, and Spark hands them to each executor's half.
 */
public class SQLPlugin implements SparkPlugin {
  private static final String PREFIX = "spark.rapids.memory.gpu.";

  public static final Map<String, String> poolSettings = new TreeMap<>();

  @Override
  public DriverPlugin driverPlugin() {
    return new DriverPlugin() {
      @Override
      public Map<String, String> init(SparkContext spark, PluginContext context) {
        Map<String, String> settings = new TreeMap<>();
        for (var setting : context.conf().getAllWithPrefix(PREFIX)) {
          settings.put(PREFIX + setting._1(), setting._2());
        }
        return settings;
      }
    };
  }

  @Override
  public ExecutorPlugin executorPlugin() {
    return new ExecutorPlugin() {
      @Override
      public void init(PluginContext context, Map<String, String> settings) {
        settings.forEach((key, value) -> poolSettings.put(key.replace(PREFIX, ""), value));
      }
    };
  }
}
