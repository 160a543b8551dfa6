import com.nvidia.spark.SQLPlugin;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.spark.BarrierTaskContext;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;
import scala.reflect.ClassTag$;

/** Has each of two executors use its card and report what it saw, then waits for the file named by its argument. */
public class Job {
  public static void main(String[] args) throws Exception {
    try (JavaSparkContext spark = new JavaSparkContext(new SparkConf())) {
      // A barrier stage runs its tasks at once, so on different executors.
      var reports = spark.parallelize(List.of(1, 2), 2).rdd().barrier()
          .mapPartitions(new Report(), false, ClassTag$.MODULE$.<String>apply(String.class));
      reports.toJavaRDD().collect().forEach(System.out::println);
      while (!Files.exists(Path.of(args[0]))) {
        Thread.sleep(100);
      }
    }
  }

  static class Report implements scala.Function1<scala.collection.Iterator<Integer>, scala.collection.Iterator<String>>, java.io.Serializable {
    @Override
    public scala.collection.Iterator<String> apply(scala.collection.Iterator<Integer> rows) {
      try {
        Process load = new ProcessBuilder("gpuload", "--memory=6Gi", "--busy=50", "--for=200ms").start();
        List<String> lines = load.inputReader().lines().toList();
        if (load.waitFor() != 0) {
          throw new IllegalStateException("gpuload failed: " + lines);
        }
        var discovered = BarrierTaskContext.get().resourcesJMap().keySet();
        return scala.collection.Iterator$.MODULE$.single(String.format("executor saw %s; resources: %s; greeting: %s; pool: %s",
            lines.get(0), discovered, System.getenv("GREETING"), SQLPlugin.poolSettings));
      } catch (Exception e) {
        throw new RuntimeException(e);
      }
    }
  }
}
